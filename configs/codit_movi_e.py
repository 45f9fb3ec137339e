"""CODiT on MOVi-E, as in the paper. docs/codit.md lists the variants.

python -m ocd.main --config=configs/codit_movi_e.py --config.data.dir=DIR
"""

from ocd.config.codit_recipe import apply_variant, make_paper_config


def get_config(variant=""):
    config = make_paper_config("movi_e", images=9_750 * 24, epochs=10, batch_size=4, slots=24)
    config.concepts.count = 18
    return apply_variant(config, variant)
