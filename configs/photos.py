"""Finds objects in a few hundred photos, in minutes on a laptop. docs/masks.md has the method.

    python -m ocd.main --config=configs/photos.py --config.data.dir=DIR

DIR is a directory of photos, or a COCO directory. `:best` makes finer masks, but is slower.
With `:codit`, the slots learn from CODiT's denoiser, on DINOv2's features, and with
`:dinosaur` from DINOSAUR's MLP decoder.
"""

from ocd.config import default_config
from ocd.errors import UserError


def get_config(variant=""):
    config = default_config()
    config.update(steps=300, eval_every=300, checkpoint_every=1000, eval_images=128)

    config.data.update(size=224, crops=2)
    config.backbone.components = 128
    config.update(latent="features", latent_channels=32)

    config.slots.update(count=7, size=128, out_size=128, init="k_means")
    config.denoiser.update(width=64, depth=1, heads=1, patch=2, mlp_ratio=2, position_period=20.0)
    config.diffusion.update(schedule="cosine", prediction="clean")
    config.diffusion.update(focus=0.9, focus_mean=-7.0)

    config.optimizer.update(name="muon", decay="cosine", b2=0.99, warmup_steps=50)
    config.optimizer.learning_rate.update(slots=2e-3, denoiser=4e-3)

    if variant in ("", "best"):
        config.backbone.update(source="facebook/dinov2-with-registers-small", features="keys")
        config.update(distillation_clusters=5, distillation_margin=0.7, distillation_walk_steps=8)
        config.slots.update(start="random_walk", iterations=1)
        config.data.crops = 1
        config.optimizer.learning_rate.slots = 5e-3
        if variant == "best":
            config.inference.update(resolution=448, refine=True)
    elif variant == "codit":
        config.update(steps=4000, eval_every=1000)
        config.slots.update(start="gaussian", iterations=5)
        config.data.crops = 4
        config.optimizer.warmup_steps = 100
    elif variant == "dinosaur":
        config.update(steps=1000, eval_every=500)
        config.slots.update(start="gaussian", iterations=5)
        config.denoiser.update(name="mlp_decoder", width=128, depth=2)
        config.optimizer.warmup_steps = 100
    else:
        raise UserError(f"There is no variant '{variant}'. Choose one of: best, codit, dinosaur.")
    return config
