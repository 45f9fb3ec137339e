"""Stable Diffusion 1.5's networks and DINOv2-B in PyTorch, with random weights."""

from typing import Any

from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import Dinov2Config, Dinov2Model

CONTEXT_SIZE = 768
SCHEDULE = 1000, 0.00085, 0.012, "scaled_linear"  # a diffusers scheduler's first arguments


def make_unet() -> Any:
    return UNet2DConditionModel(cross_attention_dim=CONTEXT_SIZE)


def make_vae() -> Any:
    return AutoencoderKL(
        down_block_types=4 * ("DownEncoderBlock2D",),
        up_block_types=4 * ("UpDecoderBlock2D",),
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )


def make_dinov2() -> Any:
    return Dinov2Model(Dinov2Config(image_size=518))
