"""CODiT on PASCAL VOC 2012, as in the paper. docs/codit.md lists the variants.

python -m ocd.main --config=configs/codit_voc.py --config.data.dir=DIR
"""

from ocd.config.codit_recipe import apply_variant, make_paper_config


def get_config(variant=""):
    config = make_paper_config("voc", images=10_582, epochs=50, batch_size=12, slots=6, size=224)
    config.slots.update(size=1152, hidden=1152)
    config.denoiser.depth = 12
    return apply_variant(config, variant)
