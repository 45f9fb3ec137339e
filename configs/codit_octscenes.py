"""CODiT on OCTScenes-B, as in the paper. docs/codit.md lists the variants.

python -m ocd.main --config=configs/codit_octscenes.py --config.data.dir=DIR
"""

from ocd.config.codit_recipe import apply_variant, make_paper_config

IMAGES = 4_900 * 10 * 3  # the paper's epoch: 3 frames from each tenth of a scene


def get_config(variant=""):
    config = make_paper_config("octscenes", images=IMAGES, epochs=15, batch_size=48, slots=15)
    config.slots.update(size=384, hidden=384)
    config.denoiser.update(width=384, depth=8, heads=6)
    config.concepts.count = 9
    return apply_variant(config, variant)
