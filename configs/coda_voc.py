"""CODA on PASCAL VOC 2012, as in the paper. docs/coda.md lists the variants.

python -m ocd.main --config=configs/coda_voc.py --config.data.dir=DIR
"""

from ocd.config.coda_recipe import paper_config, with_variant


def get_config(variant=""):
    config = paper_config("voc", slots=6, steps=250_000, contrastive_weight=0.05)
    return with_variant(config, variant)
