"""DINOSAUR's autoregressive Transformer decoder (Seitzer et al., 2023, section 3.2)."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ocd.errors import UserError
from ocd.models.attention.dot_product import compute_attention, compute_attention_weights
from ocd.models.denoisers.output import DenoiserOutput
from ocd.models.layers import Linear, make_layer_norm

XAVIER = nn.initializers.xavier_uniform()
# PyTorch initializes the query, key and value maps as one matrix with three times the outputs.
PACKED_XAVIER = nn.initializers.variance_scaling(0.5, "fan_avg", "uniform")


class Attention(nn.Module):
    """`torch.nn.MultiheadAttention`."""

    heads: int
    causal: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "b n d"], source: Float[Array, "b m d"]
    ) -> tuple[Float[Array, "b n d"], Float[Array, "b n m"]]:
        """Returns the output, and the weights without the causal mask, averaged over the heads."""
        make_linear = partial(Linear, x.shape[-1], self.dtype, bias_init=nn.initializers.zeros)
        query = make_linear(PACKED_XAVIER, name="query")(x)
        key = make_linear(PACKED_XAVIER, name="key")(source)
        value = make_linear(PACKED_XAVIER, name="value")(source)
        y = compute_attention(query, key, value, self.heads, causal=self.causal)
        weights = compute_attention_weights(query, key, self.heads, jnp.ones(key.shape[:2], bool))
        return make_linear(name="output")(y), weights


class Block(nn.Module):
    """`torch.nn.TransformerDecoderLayer`, with `norm_first` and without dropout."""

    heads: int
    mlp_ratio: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "b n d"], slots: Float[Array, "b k d"]
    ) -> tuple[Float[Array, "b n d"], Float[Array, "b n k"]]:
        width = x.shape[-1]
        y = make_layer_norm("self_norm")(x)
        x += Attention(self.heads, True, self.dtype, name="self_attention")(y, y)[0]
        y = make_layer_norm("cross_norm")(x)
        y, weights = Attention(self.heads, False, self.dtype, name="cross_attention")(y, slots)
        x += y
        y = Linear(self.mlp_ratio * width, self.dtype, name="mlp_in")(
            make_layer_norm("mlp_norm")(x)
        )
        return x + Linear(width, self.dtype, name="mlp_out")(nn.relu(y)), weights


class TransformerDecoder(nn.Module):
    """Predicts each position of the target from the slots and the positions before it.

    Its width is the target's channel count. Its masks are the last block's cross-attention.
    """

    conditioning = "autoregressive"
    returns_masks = True

    depth: int
    heads: int
    mlp_ratio: int = 4
    dtype: DTypeLike = jnp.float32

    @staticmethod
    def read_config(section: Mapping[str, Any]) -> dict[str, Any]:
        return {name: section[name] for name in ("depth", "heads", "mlp_ratio")}

    @nn.compact
    def __call__(
        self, slots: Float[Array, "b k d"], target: Float[Array, "b h w c"]
    ) -> DenoiserOutput:
        batch_size, height, _, channels = target.shape
        if channels % self.heads:
            raise UserError(
                f"denoiser.heads ({self.heads}) must divide the target's {channels} channels."
            )

        def embed_tokens(tokens: Array, name: str) -> Array:
            linear = Linear(channels, self.dtype, XAVIER, bias=False, name=f"{name}_embedding")
            return make_layer_norm(f"{name}_norm")(linear(tokens))

        start = self.param("start_token", nn.initializers.normal(channels**-0.5), (1, 1, channels))
        previous = rearrange(target, "b h w c -> b (h w) c")[:, :-1]
        x = embed_tokens(jnp.concatenate([start.repeat(batch_size, 0), previous], axis=1), "input")
        slots = embed_tokens(slots, "slot")
        for index in range(self.depth):
            block = Block(self.heads, self.mlp_ratio, self.dtype, name=f"block_{index}")
            x, weights = block(x, slots)
        masks = rearrange(weights, "b (h w) k -> b k h w", h=height)
        return DenoiserOutput(x.reshape(target.shape), masks)
