"""DINOSAUR on COCO 2017, with the Transformer decoder. docs/dinosaur.md lists the variants.

python -m ocd.main --config=configs/dinosaur_coco.py --config.data.dir=DIR
"""

from ocd.config.dinosaur_recipe import make_paper_config, select_decoder


def get_config(variant=""):
    config = make_paper_config("coco", "timm/vit_base_patch16_224.dino", slots=7, slot_size=256)
    config.data.score_size = 320
    return select_decoder(config, variant or "transformer", mlp_width=2048, heads=8)
