"""The Diffusion Transformer with adaLN-Zero conditioning (Peebles and Xie, 2023), in parts."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ocd.models.attention.dot_product import compute_attention, compute_attention_weights
from ocd.models.denoisers.context import PROJECTED, Context, get_or_compute_variable
from ocd.models.layers import Linear, broadcast_like, compute_sinusoids, make_layer_norm

ZEROS = nn.initializers.zeros
XAVIER = nn.initializers.xavier_uniform()


def make_position_embedding(
    grid_height: int, grid_width: int, size: int, period: float
) -> Float[Array, "n size"]:
    y, x = jnp.indices((grid_height, grid_width), jnp.float32).reshape(2, -1)
    return jnp.concatenate(
        [compute_sinusoids(y, size // 2, period), compute_sinusoids(x, size // 2, period)],
        axis=-1,
    )


class TimestepEmbedding(nn.Module):
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, t: Int[Array, " b"]) -> Float[Array, "b d"]:
        init = nn.initializers.normal(0.02)
        x = Linear(self.width, self.dtype, init, ZEROS, name="mlp_in")(compute_sinusoids(t, 256))
        return Linear(self.width, self.dtype, init, ZEROS, name="mlp_out")(nn.silu(x))


class Modulation(nn.Module):
    """adaLN-Zero: shifts, scales and gates regressed from the condition, initialized to zero."""

    count: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, condition: Float[Array, "b d"]) -> list[Float[Array, "b 1 d"]]:
        linear = Linear(self.count * condition.shape[-1], self.dtype, ZEROS, ZEROS, name="linear")
        return jnp.split(linear(nn.silu(condition))[:, None], self.count, axis=-1)


def apply_modulation(
    x: Float[Array, "b n d"], shift: Float[Array, "b 1 d"], scale: Float[Array, "b 1 d"]
) -> Float[Array, "b n d"]:
    y = make_layer_norm(dtype=scale.dtype, epsilon=1e-6, affine=False)(x)
    return y * broadcast_like(1 + scale, y) + broadcast_like(shift, y)


class Block(nn.Module):
    heads: int
    mlp_ratio: int
    dtype: DTypeLike
    attention_implementation: str = "xla"

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "b n d"],
        condition: Float[Array, "b d"],
        context: Context | None = None,
    ) -> tuple[Float[Array, "b n d"], Float[Array, "b n m"] | None]:
        """Returns the output tokens, and the cross-attention weights if `context` is given."""

        def make_linear(name: str, features: int = x.shape[-1]) -> Linear:
            return Linear(features, self.dtype, XAVIER, ZEROS, name=name)

        # Without the barrier, XLA recomputes the sum of all later blocks' gradients at each use.
        x = jax.lax.optimization_barrier(x)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = Modulation(
            6, self.dtype, name="modulation"
        )(condition)
        y = apply_modulation(x, shift, scale)
        q, k, v = (make_linear(name)(y) for name in ("query", "key", "value"))
        y = compute_attention(q, k, v, self.heads, implementation=self.attention_implementation)
        x += broadcast_like(gate, x) * make_linear("out")(y)
        attention_weights = None
        if context:
            q = make_linear("cross_query")(make_layer_norm("cross_norm", self.dtype, 1e-6)(x))
            tokens = context.tokens
            k, v = get_or_compute_variable(
                self,
                PROJECTED,
                "context",
                lambda: (make_linear("cross_key")(tokens), make_linear("cross_value")(tokens)),
            )
            x += make_linear("cross_out")(
                compute_attention(
                    q,
                    k,
                    v,
                    self.heads,
                    context.key_mask,
                    implementation=self.attention_implementation,
                )
            )
            attention_weights = compute_attention_weights(q, k, self.heads, context.key_mask)
        y = make_linear("mlp_in", self.mlp_ratio * x.shape[-1])(
            apply_modulation(x, mlp_shift, mlp_scale)
        )
        return x + broadcast_like(mlp_gate, x) * make_linear("mlp_out")(
            jax.checkpoint(nn.gelu)(y)
        ), attention_weights


class FinalLayer(nn.Module):
    features: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "b n d"], condition: Float[Array, "b d"]
    ) -> Float[Array, "b n f"]:
        shift, scale = Modulation(2, self.dtype, name="modulation")(condition)
        linear = Linear(self.features, self.dtype, ZEROS, ZEROS, name="linear")
        return linear(apply_modulation(x, shift, scale))


class DiT(nn.Module):
    """The hyperparameters and input layers that both DiT denoisers share."""

    width: int
    depth: int
    heads: int
    patch: int
    mlp_ratio: int = 4
    position_period: float = 10_000
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    attention_implementation: str = "xla"

    @staticmethod
    def read_config(section: Mapping[str, Any]) -> dict[str, Any]:
        names = ("width", "depth", "heads", "patch", "mlp_ratio", "position_period")
        return {name: section[name] for name in names}

    @property
    def input_multiple(self) -> int:
        return self.patch

    @nn.nowrap
    def embed_inputs(
        self, noisy: Float[Array, "b h w c"], t: Int[Array, " b"]
    ) -> tuple[Float[Array, "b n d"], Float[Array, "b d"]]:
        """Returns the patch tokens and the timestep embedding."""
        grid_height, grid_width = (size // self.patch for size in noisy.shape[1:3])
        x = rearrange(noisy, "b (h y) (w x) c -> b (h w) (y x c)", h=grid_height, w=grid_width)
        x = Linear(self.width, self.dtype, XAVIER, ZEROS, name="patch_embedding")(x)
        x += make_position_embedding(
            grid_height, grid_width, self.width, self.position_period
        ).astype(self.dtype)
        return x, TimestepEmbedding(self.width, self.dtype, name="time_embedding")(t)

    @nn.nowrap
    def make_block(self, index: int) -> Block:
        block_class = nn.remat(Block) if self.remat else Block
        return block_class(
            self.heads,
            self.mlp_ratio,
            self.dtype,
            self.attention_implementation,
            name=f"block_{index}",
        )
