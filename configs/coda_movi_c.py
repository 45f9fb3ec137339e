"""CODA on MOVi-C, as in the paper. docs/coda.md lists the variants.

python -m ocd.main --config=configs/coda_movi_c.py --config.data.dir=DIR
"""

from ocd.config.coda_recipe import paper_config, with_variant


def get_config(variant=""):
    config = paper_config("movi_c", slots=11, steps=250_000, contrastive_weight=0.05)
    return with_variant(config, variant)
