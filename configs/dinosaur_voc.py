"""DINOSAUR on PASCAL VOC 2012, with the Transformer decoder. docs/dinosaur.md lists the variants.

python -m ocd.main --config=configs/dinosaur_voc.py --config.data.dir=DIR
"""

from ocd.config.dinosaur_recipe import make_paper_config, select_decoder


def get_config(variant=""):
    config = make_paper_config("voc", "timm/vit_base_patch16_224.dino", slots=6, slot_size=256)
    config.steps = 300_000
    config.data.update(score_size=320, crops=0, min_crop=1.0)
    return select_decoder(config, variant or "transformer", mlp_width=2048, heads=4)
