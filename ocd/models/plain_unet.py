"""A UNet that has attention only in its mid block: CODiT's backbone and per-slot UNet ablation.

Names are those of diffusers' `UNet2DModel`.
"""

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange, repeat
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ocd.models.denoisers.output import DenoiserOutput, mix_predictions
from ocd.models.layers import Conv, GroupNorm, Linear
from ocd.models.resnet import ResnetBlock, SelfAttention, embed_time, run_unet_levels

EPSILON = 1e-5


class PlainUNet(nn.Module):
    widths: tuple[int, ...]
    depth: int
    heads: int
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    attention_implementation: str = "xla"

    @staticmethod
    def read_config(section: Mapping[str, Any]) -> dict[str, Any]:
        widths = tuple(section["width"] * multiplier for multiplier in section["multipliers"])
        return {"widths": widths, "depth": section["depth"], "heads": section["heads"]}

    @property
    def input_multiple(self) -> int:
        return 2 ** (len(self.widths) - 1)

    @nn.nowrap
    def run_unet(
        self, x: Float[Array, "b h w i"], channels: int, condition: Float[Array, "b e"] | None
    ) -> Float[Array, "b h w o"]:
        dtype = self.dtype
        groups = math.gcd(32, self.widths[0] // 2)
        Resnet = nn.remat(ResnetBlock) if self.remat else ResnetBlock

        def apply_layer(x: Array, block: str, index: int, level: int) -> Array:
            name = f"{block}.resnets.{index}"
            x = Resnet(self.widths[level], groups, EPSILON, dtype, name=name)(x, condition)
            if (block, index) == ("mid_block", 0):
                name = "mid_block.attentions.0"
                x = SelfAttention(
                    self.heads, groups, EPSILON, dtype, self.attention_implementation, name=name
                )(x)
            return x

        x = run_unet_levels(x, apply_layer, self.widths, self.depth, dtype)
        x = nn.silu(GroupNorm(groups, EPSILON, name="conv_norm_out")(x))
        return Conv(channels, 3, dtype, name="conv_out")(x).astype(jnp.float32)


class UNetBackbone(PlainUNet):
    """Maps images in [-1, 1] to one feature vector per patch."""

    has_pytorch_port = True

    patch: int = 4

    @staticmethod
    def read_config(section: Mapping[str, Any]) -> dict[str, Any]:
        return PlainUNet.read_config(section) | {"patch": section["patch"]}

    @property
    def input_multiple(self) -> int:
        return self.patch * 2 ** (len(self.widths) - 1)

    @property
    def width(self) -> int:
        return self.widths[0]

    @nn.compact
    def __call__(self, images: Float[Array, "b H W 3"]) -> Float[Array, "b h w d"]:
        stem = Conv(self.width, self.patch, self.dtype, self.patch, (0, 0), name="stem")
        return self.run_unet(stem(images), self.width, None)


class CompositionalUNet(PlainUNet):
    """CODiT with this UNet in place of the DiT, and the slot as its class embedding."""

    conditioning = "slots"
    returns_masks = True
    has_pytorch_port = True

    @nn.compact
    def __call__(
        self,
        noisy: Float[Array, "b h w c"],
        t: Int[Array, " b"],
        slots: Float[Array, "b k s"],
        present: Bool[Array, "b k"] | None = None,
    ) -> DenoiserOutput:
        time = embed_time(t, self.widths[0], self.dtype)
        condition = time[:, None] + Linear(time.shape[-1], self.dtype, name="slot_embedding")(slots)
        x = repeat(noisy, "b h w c -> (b k) h w c", k=slots.shape[1])
        x = self.run_unet(x, noisy.shape[-1] + 1, rearrange(condition, "b k e -> (b k) e"))
        x = rearrange(x, "(b k) h w c -> b k h w c", b=len(noisy))
        masks, prediction = mix_predictions(x[..., :-1], x[..., -1:], present)
        return DenoiserOutput(prediction, masks[..., 0], x[..., :-1])
