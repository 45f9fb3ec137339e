"""CODiT on FFHQ, as in the paper. docs/codit.md lists the variants.

python -m ocd.main --config=configs/codit_ffhq.py --config.data.dir=DIR
"""

from ocd.config.codit_recipe import apply_variant, make_paper_config


def get_config(variant=""):
    config = make_paper_config("ffhq", images=60_000, epochs=25, batch_size=12, slots=4)
    config.denoiser.update(depth=12, heads=6)
    config.concepts.count = 4
    return apply_variant(config, variant)
