"""CODA on COCO 2017, as in the paper. docs/coda.md lists the variants.

python -m ocd.main --config=configs/coda_coco.py --config.data.dir=DIR
"""

from ocd.config.coda_recipe import apply_variant, make_paper_config


def get_config(variant=""):
    # The weight is that of the authors' code. The paper's Table 11 has 0.003.
    config = make_paper_config("coco", slots=7, steps=500_000, contrastive_weight=0.03)
    return apply_variant(config, variant)
