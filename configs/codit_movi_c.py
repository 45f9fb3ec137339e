"""CODiT on MOVi-C, as in the paper. docs/codit.md lists the variants.

python -m ocd.main --config=configs/codit_movi_c.py --config.data.dir=DIR
"""

from ocd.config.codit_recipe import apply_variant, make_paper_config


def get_config(variant=""):
    config = make_paper_config("movi_c", images=9_750 * 24, epochs=5, batch_size=8, slots=11)
    config.concepts.count = 18
    return apply_variant(config, variant)
