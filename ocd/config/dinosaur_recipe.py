"""The settings that DINOSAUR's authors published, which the DINOSAUR presets share."""

import math

from ml_collections import ConfigDict

from ocd.config.defaults import default_config
from ocd.config.schema.constants import FINAL_RATE_FRACTION
from ocd.errors import UserError

WARMUP_STEPS = 10_000
HALF_LIFE_STEPS = 100_000  # of the learning rate, after the warm-up
DECODERS = {"mlp": "mlp_decoder", "transformer": "transformer_decoder"}


def make_paper_config(dataset: str, source: str, slots: int, slot_size: int) -> ConfigDict:
    config = default_config()
    config.update(steps=500_000, batch_size=64, latent="features")
    config.update(log_every=100, checkpoint_every=2_000, eval_every=10_000, eval_images=1_000)

    config.data.update(name=dataset, size=224, crops=1, flip=True)
    config.backbone.update(name="dino", source=source, features="tokens:12")
    config.slots.update(name="dinosaur", count=slots, size=slot_size, out_size=slot_size)
    config.slots.update(hidden=4 * slot_size, iterations=3, epsilon=1e-8)

    # The exponential decay that ends at this step halves the rate every `HALF_LIFE_STEPS`.
    decay_steps = WARMUP_STEPS + round(HALF_LIFE_STEPS * -math.log2(FINAL_RATE_FRACTION))
    config.optimizer.update(decay="exponential", warmup_steps=WARMUP_STEPS, decay_steps=decay_steps)
    config.optimizer.weight_decay = 0.0
    config.optimizer.learning_rate.update(slots=4e-4, denoiser=4e-4)
    return config


def select_decoder(config: ConfigDict, variant: str, mlp_width: int, heads: int) -> ConfigDict:
    """Sets the decoder that `variant` names: `mlp` or `transformer`."""
    if variant not in DECODERS:
        raise UserError(f"There is no variant '{variant}'. Choose one of: {', '.join(DECODERS)}.")
    sizes = {"width": mlp_width, "depth": 3} if variant == "mlp" else {"heads": heads, "depth": 4}
    config.denoiser.update(name=DECODERS[variant], **sizes)
    return config
