"""The CODiT paper's Table 4 and ablations, which the CODiT presets share."""

import math

from ml_collections import ConfigDict

from ocd.config.defaults import default_config
from ocd.errors import UserError

DINO_SOURCE = "timm/vit_base_patch16_224.dino"  # ViT-B/16, as in DINOSAUR
WARMUP_FRACTION = 0.02  # of the steps


def make_paper_config(
    dataset: str, images: int, epochs: int, batch_size: int, slots: int, size: int = 256
) -> ConfigDict:
    """Returns the paper's config for `dataset`. `images` is the image count of one epoch."""
    config = default_config()
    config.paper = f"codit_{dataset}"
    config.update(steps=math.ceil(epochs * images / batch_size), batch_size=batch_size)
    config.update(microbatches=0, remat=None)
    config.update(log_every=100, checkpoint_every=2_000, eval_every=5_000, eval_images=1_000)

    config.data.update(name=dataset, size=size, score_size=size, flip=False)
    config.backbone.update(name="unet", patch=4, width=128, multipliers=(1, 2, 2, 4))
    config.backbone.update(depth=2, heads=8)
    config.slots.update(count=slots, size=768, hidden=768, out_size=0, iterations=3)

    config.update(latent="vae", base="stabilityai/sd-vae-ft-mse")
    config.denoiser.update(patch=2, width=768, depth=10, heads=12, unconditional=True)

    config.optimizer.update(decay="exponential", warmup_steps=round(WARMUP_FRACTION * config.steps))
    config.optimizer.learning_rate.update(backbone=3e-5, slots=3e-5, denoiser=1e-4)
    return config


def apply_variant(config: ConfigDict, variant: str) -> ConfigDict:
    is_real_world = config.data.name in ("voc", "coco")
    if variant == "unet":
        config.denoiser.update(name="codit_unet", width=128, depth=2, heads=8)
        if is_real_world:  # their 28 x 28 latents halve only twice
            config.denoiser.multipliers = (1, 2, 4)
    elif variant == "dit_ca":
        config.denoiser.update(name="cross_attention_dit", unconditional=False)
    elif variant == "bo_qsa":
        config.slots.update(start="learned", bi_level=True)
    elif variant == "dino" and is_real_world:
        config.backbone.update(name="dino", source=DINO_SOURCE)
    elif variant:
        choices = "unet, dit_ca, bo_qsa, dino" if is_real_world else "unet, dit_ca, bo_qsa"
        raise UserError(f"There is no variant '{variant}'. Choose one of: {choices}.")
    if config.paper and variant:
        config.paper += f":{variant}"
    return config
