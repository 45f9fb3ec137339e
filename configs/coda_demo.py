"""CODA in miniature: registers and the contrastive term on a small DiT, with synthetic shapes.

It needs no download, and trains in minutes on a CPU. docs/coda.md lists the variants.
"""

from ocd.config import default_config
from ocd.config.coda_recipe import apply_variant


def get_config(variant=""):
    config = default_config()
    config.steps = 2000
    config.eval_every = config.checkpoint_every = 500

    config.data.update(name="synthetic", size=32, score_size=32, flip=False)
    config.backbone.update(name="cnn", width=32, kernels=(1, 1))
    config.slots.update(count=6, size=32, hidden=64, out_size=32)
    config.slots.update(iterations=10, start="learned", bi_level=True, init="k_means")

    config.denoiser.update(name="cross_attention_dit", width=64, depth=1, heads=2, patch=4)
    config.denoiser.update(mlp_ratio=2, position_period=20.0)
    config.registers.update(kind="learned", count=4)
    config.conditioning_dropout = 0.1
    config.contrastive.update(weight=0.05, swap=0.5, start=700)
    config.diffusion.update(schedule="cosine", prediction="clean", focus=0.9, focus_mean=-4.0)

    config.optimizer.update(name="muon", decay="cosine", b2=0.99)
    config.optimizer.learning_rate.update(backbone=4e-3, slots=8e-3, denoiser=4e-3)
    return apply_variant(config, variant, is_pretrained=False)
