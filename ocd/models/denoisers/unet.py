"""Stable Diffusion's UNet (Rombach et al., 2022). Names are diffusers'."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ocd.models.attention.dot_product import compute_attention, compute_attention_weights
from ocd.models.denoisers.context import PREFIX, PROJECTED, Context, get_or_compute_variable
from ocd.models.denoisers.output import DenoiserOutput
from ocd.models.layers import Conv, GroupNorm, Linear, apply_gelu, make_layer_norm
from ocd.models.resnet import ResnetBlock, embed_time, run_unet_levels


class Attention(nn.Module):
    heads: int
    dtype: DTypeLike
    attention_implementation: str = "xla"

    @nn.compact
    def __call__(
        self, x: Float[Array, "b n d"], context: Context | None = None
    ) -> tuple[Float[Array, "b n d"], Float[Array, "b n m"] | None]:
        """Applies self-attention, or cross-attention to `context` and also returns its weights."""
        width = x.shape[-1]
        source, key_mask = (context.tokens, context.key_mask) if context else (x, None)

        def make_linear(name: str) -> Linear:
            return Linear(width, self.dtype, bias=False, name=name)

        def project_key_value() -> tuple[Array, Array]:
            return make_linear("to_k")(source), make_linear("to_v")(source)

        q = make_linear("to_q")(x)
        k, v = (
            get_or_compute_variable(self, PROJECTED, "context", project_key_value)
            if context
            else project_key_value()
        )
        y = compute_attention(
            q, k, v, self.heads, key_mask, implementation=self.attention_implementation
        )
        y = Linear(width, self.dtype, name="to_out.0")(y)
        return y, compute_attention_weights(q, k, self.heads, context.key_mask) if context else None


@jax.checkpoint  # recomputation is faster than storing the intermediates
def apply_geglu(x: Float[Array, "b n 2*d"]) -> Float[Array, "b n d"]:
    value, gate = jnp.split(x, 2, axis=-1)
    return value * apply_gelu(gate)


class TransformerBlock(nn.Module):
    heads: int
    dtype: DTypeLike
    attention_implementation: str = "xla"
    first: bool = False  # whether this is the UNet's first transformer

    @nn.compact
    def __call__(
        self, x: Float[Array, "b n d"], context: Context
    ) -> tuple[Float[Array, "b n d"], Float[Array, "b n m"]]:
        width = x.shape[-1]
        dtype = self.dtype
        make_attention = partial(Attention, self.heads, dtype, self.attention_implementation)

        def apply_self_attention() -> Array:
            return x + make_attention(name="attn1")(make_layer_norm("norm1", dtype)(x))[0]

        x = (
            get_or_compute_variable(self, PREFIX, "x", apply_self_attention)
            if self.first
            else apply_self_attention()
        )
        y, attention_weights = make_attention(name="attn2")(
            make_layer_norm("norm2", dtype)(x), context
        )
        assert attention_weights is not None
        x += y
        y = Linear(8 * width, dtype, name="ff.net.0.proj")(make_layer_norm("norm3", dtype)(x))
        return x + Linear(width, dtype, name="ff.net.2")(apply_geglu(y)), attention_weights


class SpatialTransformer(nn.Module):
    heads: int
    groups: int
    dtype: DTypeLike
    attention_implementation: str = "xla"
    first: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "b h w d"], context: Context
    ) -> tuple[Float[Array, "b h w d"], Float[Array, "b h w m"]]:
        batch_size, grid_height, grid_width, width = x.shape
        y = Conv(width, 1, self.dtype, name="proj_in")(GroupNorm(self.groups, 1e-6, name="norm")(x))
        block = TransformerBlock(
            self.heads,
            self.dtype,
            self.attention_implementation,
            self.first,
            name="transformer_blocks.0",
        )
        y, attention_weights = block(y.reshape(batch_size, -1, width), context)
        y = Conv(width, 1, self.dtype, name="proj_out")(y.reshape(x.shape))
        return x + y, attention_weights.reshape(batch_size, grid_height, grid_width, -1)


class UNet(nn.Module):
    conditioning = "context"
    returns_cross_attention = True
    has_pytorch_port = True
    is_pretrained = True

    widths: tuple[int, ...]
    attends: tuple[bool, ...]  # whether each level's down and up blocks have transformers
    depth: int
    heads: int
    groups: int
    epsilon: float
    channels: int
    context_size: int
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    attention_implementation: str = "xla"

    @property
    def input_multiple(self) -> int:
        return 2 ** (len(self.widths) - 1)

    @nn.compact
    def __call__(
        self, noisy: Float[Array, "b h w c"], t: Int[Array, " b"], context: Context
    ) -> DenoiserOutput:
        dtype = self.dtype
        groups = self.groups
        attention_maps: list[Array] = []
        Resnet = nn.remat(ResnetBlock) if self.remat else ResnetBlock
        Transformer = nn.remat(SpatialTransformer) if self.remat else SpatialTransformer
        time = embed_time(t, self.widths[0], dtype)

        def apply_layer(x: Array, block: str, index: int, level: int) -> Array:
            name = f"{block}.resnets.{index}"
            resnet = partial(
                Resnet(self.widths[level], groups, self.epsilon, dtype, name=name), x, time
            )
            x = (
                resnet()
                if attention_maps
                else get_or_compute_variable(self, PREFIX, f"after {name}", resnet)
            )
            has_transformer = index == 0 if block == "mid_block" else self.attends[level]
            if has_transformer:
                name = f"{block}.attentions.{index}"
                transformer = Transformer(
                    self.heads,
                    groups,
                    dtype,
                    self.attention_implementation,
                    not attention_maps,
                    name=name,
                )
                x, attention_weights = transformer(x, context)
                attention_maps.append(attention_weights)
            return x

        x = run_unet_levels(noisy, apply_layer, self.widths, self.depth, dtype)
        x = nn.silu(GroupNorm(groups, self.epsilon, name="conv_norm_out")(x))
        prediction = Conv(self.channels, 3, dtype, name="conv_out")(x)
        return DenoiserOutput(prediction.astype(jnp.float32), cross_attention=tuple(attention_maps))
