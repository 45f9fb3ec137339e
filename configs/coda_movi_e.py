"""CODA on MOVi-E, as in the paper. docs/coda.md lists the variants.

python -m ocd.main --config=configs/coda_movi_e.py --config.data.dir=DIR
"""

from ocd.config.coda_recipe import apply_variant, make_paper_config


def get_config(variant=""):
    config = make_paper_config("movi_e", slots=24, steps=250_000, contrastive_weight=0.05)
    return apply_variant(config, variant)
