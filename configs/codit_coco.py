"""CODiT on COCO 2017, as in the paper. docs/codit.md lists the variants.

python -m ocd.main --config=configs/codit_coco.py --config.data.dir=DIR
"""

from ocd.config.codit_recipe import apply_variant, make_paper_config


def get_config(variant=""):
    config = make_paper_config("coco", images=118_287, epochs=50, batch_size=12, slots=7, size=224)
    config.slots.update(size=1152, hidden=1152)
    config.denoiser.depth = 12
    return apply_variant(config, variant)
