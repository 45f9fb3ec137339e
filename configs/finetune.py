"""A short run on a directory of your own images, from any model's weights.

    ocd train --config=finetune --config.init_from=MODEL --config.data.dir=DIR

A key that is None takes the value that MODEL was trained with.
"""

from ocd.config import default_config
from ocd.config.defaults import unset_inherited_keys


def get_config():
    config = unset_inherited_keys(default_config())
    config.update(steps=500, batch_size=8, log_every=25, eval_every=250, checkpoint_every=250)
    config.data.crops = 4
    config.optimizer.update(rate_scale=0.25, warmup_steps=20, decay="cosine")
    return config
