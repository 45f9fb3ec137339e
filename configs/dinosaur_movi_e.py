"""DINOSAUR on MOVi-E, with the MLP decoder. docs/dinosaur.md lists the variants.

python -m ocd.main --config=configs/dinosaur_movi_e.py --config.data.dir=DIR
"""

from ocd.config.dinosaur_recipe import make_paper_config, select_decoder


def get_config(variant=""):
    config = make_paper_config("movi_e", "timm/vit_small_patch8_224.dino", slots=24, slot_size=128)
    config.data.update(score_size=128, flip=False)
    return select_decoder(config, variant or "mlp", mlp_width=1024, heads=4)
