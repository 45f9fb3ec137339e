"""CODiT on CLEVRTex, as in the paper. docs/codit.md lists the variants.

python -m ocd.main --config=configs/codit_clevrtex.py --config.data.dir=DIR
"""

from ocd.config.codit_recipe import apply_variant, make_paper_config


def get_config(variant=""):
    config = make_paper_config("clevrtex", images=48_000, epochs=20, batch_size=8, slots=11)
    config.data.update(crops=0, min_crop=1.0)
    config.concepts.count = 5
    return apply_variant(config, variant)
