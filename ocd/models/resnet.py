"""The parts that the UNets and the VAE share. Names are diffusers'."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ocd.models.attention.dot_product import compute_attention
from ocd.models.layers import (
    Conv,
    DoublingConv,
    GroupNorm,
    Linear,
    broadcast_like,
    compute_sinusoids,
)


class ResnetBlock(nn.Module):
    width: int
    groups: int
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "b h w i"], time: Float[Array, "b e"] | None = None
    ) -> Float[Array, "b h w o"]:
        y = nn.silu(GroupNorm(self.groups, self.epsilon, name="norm1")(x))
        y = Conv(self.width, 3, self.dtype, name="conv1")(y)
        if time is not None:
            shift = Linear(self.width, self.dtype, name="time_emb_proj")(nn.silu(time))
            y += broadcast_like(shift[:, None, None], y)
        y = nn.silu(GroupNorm(self.groups, self.epsilon, name="norm2")(y))
        if x.shape[-1] != self.width:
            x = Conv(self.width, 1, self.dtype, name="conv_shortcut")(x)
        return x + Conv(self.width, 3, self.dtype, name="conv2")(y)


class Upsample(nn.Module):
    """Nearest-neighbor 2x upsampling, followed by a convolution."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b H W c"]:
        return DoublingConv(x.shape[-1], 3, self.dtype, name="conv")(x)


class SelfAttention(nn.Module):
    heads: int
    groups: int
    epsilon: float
    dtype: DTypeLike
    attention_implementation: str = "xla"

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        batch_size, _, _, width = x.shape
        y = GroupNorm(self.groups, self.epsilon, name="group_norm")(x).reshape(
            batch_size, -1, width
        )
        q, k, v = (Linear(width, self.dtype, name=name)(y) for name in ("to_q", "to_k", "to_v"))
        y = Linear(width, self.dtype, name="to_out.0")(
            compute_attention(q, k, v, self.heads, implementation=self.attention_implementation)
        )
        return x + y.reshape(x.shape)


def embed_time(t: Int[Array, " b"], width: int, dtype: DTypeLike) -> Float[Array, "b 4*width"]:
    """Returns the timestep embedding.

    Its layers belong to the calling module, as do those of `run_unet_levels`.
    """
    time = Linear(4 * width, dtype, name="time_embedding.linear_1")(compute_sinusoids(t, width))
    return Linear(4 * width, dtype, name="time_embedding.linear_2")(nn.silu(time))


def run_unet_levels(
    x: Float[Array, "b h w i"],
    apply_layer: Callable[[Array, str, int, int], Array],
    widths: tuple[int, ...],
    depth: int,
    dtype: DTypeLike,
) -> Float[Array, "b h w o"]:
    """Runs a UNet's down, mid and up blocks with their skip connections.

    Each layer is computed by `apply_layer(x, block_name, index_in_block, level)`.
    """
    last_level = len(widths) - 1
    x = Conv(widths[0], 3, dtype, name="conv_in")(x)
    skips = [x]
    for level, width in enumerate(widths):
        for index in range(depth):
            x = apply_layer(x, f"down_blocks.{level}", index, level)
            skips.append(x)
        if level < last_level:
            name = f"down_blocks.{level}.downsamplers.0.conv"
            x = Conv(width, 3, dtype, stride=2, name=name)(x)
            skips.append(x)

    for index in range(2):
        x = apply_layer(x, "mid_block", index, last_level)

    for level in range(last_level, -1, -1):
        block = f"up_blocks.{last_level - level}"
        for index in range(depth + 1):
            x = apply_layer(jnp.concatenate([x, skips.pop()], axis=-1), block, index, level)
        if level:
            x = Upsample(dtype, name=f"{block}.upsamplers.0")(x)
    return x
