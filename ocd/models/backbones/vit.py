"""The Vision Transformer of DINO, DINOv2 (with or without registers) and DINOv3."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ocd.config.backbone_features import parse_features
from ocd.models.attention.dot_product import compute_attention
from ocd.models.backbones.positions import (
    apply_rotary_embedding,
    compute_rotary_angles,
    resize_positions,
)
from ocd.models.layers import Linear, apply_gelu, apply_params, make_layer_norm

MAX_SINGLE_IMAGE_KEYS = 2048  # one image's attention weights are small, and faster without blocks
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Block(nn.Module):
    heads: int
    mlp_ratio: int
    layer_scale: bool
    gated_mlp: bool
    epsilon: float
    dtype: DTypeLike
    attention_implementation: str = "xla"

    @nn.compact
    def __call__(
        self, x: Float[Array, "b n d"], angles: Float[Array, "n a"] | None = None
    ) -> tuple[Float[Array, "b n d"], Float[Array, "b n d"]]:
        """Returns the tokens, and the attention's keys before they are rotated by `angles`."""
        width = x.shape[-1]

        def apply_layer_scale(name: str, y: Array) -> Array:
            return self.param(name, nn.initializers.ones, (width,)) * y if self.layer_scale else y

        y = make_layer_norm("attention_norm", self.dtype, self.epsilon)(x)
        q, keys, v = (Linear(width, self.dtype, name=name)(y) for name in ("query", "key", "value"))
        k = keys
        if angles is not None:
            q, k = apply_rotary_embedding(q, angles), apply_rotary_embedding(k, angles)
        y = compute_attention(
            q,
            k,
            v,
            self.heads,
            implementation=self.attention_implementation,
            max_unblocked_keys=MAX_SINGLE_IMAGE_KEYS if len(x) == 1 else 0,
        )
        y = Linear(width, self.dtype, name="out")(y)
        x += apply_layer_scale("attention_scale", y)

        y = make_layer_norm("mlp_norm", self.dtype, self.epsilon)(x)
        hidden = Linear(self.mlp_ratio * width, self.dtype, name="mlp_in")(y)
        if self.gated_mlp:
            hidden *= nn.silu(Linear(self.mlp_ratio * width, self.dtype, name="mlp_gate")(y))
        else:
            hidden = apply_gelu(hidden)
        y = Linear(width, self.dtype, name="mlp_out")(hidden)
        return x + apply_layer_scale("mlp_scale", y), keys


# All the blocks share these two traces, which cuts a command's startup time by a second.
_init_block = jax.jit(lambda block, key, x: block.init(key, x)["params"], static_argnums=0)
_apply_block = jax.jit(apply_params, static_argnums=0)


class ViT(nn.Module):
    """Maps images in [-1, 1], whose size is a multiple of `patch`, to a grid of features."""

    is_pretrained = True
    returns_tokens = True
    has_pytorch_port = True

    width: int
    depth: int
    heads: int
    mlp_ratio: int = 4
    patch: int = 14
    table_side: int = 37
    v2: bool = True  # LayerScale, and positions resized as in Meta's code, not as in transformers
    epsilon: float = 1e-6
    registers: int = 0
    rope_theta: float = 0.0  # above 0, DINOv3's rotary embedding replaces the position table
    gated_mlp: bool = False
    features: str = "tokens"  # as in `backbone.features`
    dtype: DTypeLike = jnp.float32
    attention_implementation: str = "xla"

    @property
    def family(self) -> str:
        return "dinov3" if self.rope_theta else "dinov2" if self.v2 else "dino"

    @property
    def channels(self) -> int:
        return self.width * len(parse_features(self.features, self.depth))

    @nn.compact
    def __call__(
        self, images: Float[Array, "b H W 3"], pooled: bool = False, with_tokens: bool = False
    ) -> Float[Array, "b *grid d"] | tuple[Float[Array, "b h w d"], Float[Array, "b h w t"]]:
        """Returns the grid of `features`, or the class token if `pooled`.

        `with_tokens` returns a pair: that grid, and the grid of the final tokens.
        """
        x = ((images + 1) / 2 - IMAGENET_MEAN) / IMAGENET_STD
        x = rearrange(x, "b (h y) (w x) c -> b h w (c y x)", y=self.patch, x=self.patch)
        x = Linear(self.width, self.dtype, name="patch_embedding")(x)
        _, grid_height, grid_width, _ = x.shape
        x = self._make_tokens(x)
        prefix_count = 1 + self.registers

        angles = None
        if self.rope_theta:
            head_size = self.width // self.heads
            angles = compute_rotary_angles(grid_height, grid_width, head_size, self.rope_theta)
            angles = np.pad(angles, [(prefix_count, 0), (0, 0)])  # only patches are rotated

        # XLA eliminates the blocks whose outputs no feature needs.
        outputs = {}
        sizes = self.heads, self.mlp_ratio, self.v2, self.gated_mlp, self.epsilon
        block = Block(*sizes, self.dtype, self.attention_implementation, parent=None)
        for index in range(self.depth):
            params = self.param(f"block_{index}", partial(_init_block, block, x=x))
            x, outputs["keys", index] = _apply_block(block, params, x, angles)
            outputs["tokens", index] = x
        x = make_layer_norm("norm", jnp.float32, self.epsilon)(x)
        if pooled:
            return x[:, 0]
        outputs["normalized_tokens", self.depth - 1] = x

        parts = [outputs[feature] for feature in parse_features(self.features, self.depth)]
        parts = [part[:, prefix_count:].astype(jnp.float32) for part in parts]
        if len(parts) > 1:  # so that none dominates
            parts = [part / jnp.sqrt((part**2).mean(axis=-1, keepdims=True)) for part in parts]
        to_grid = partial(rearrange, pattern="b (h w) d -> b h w d", h=grid_height)
        features = to_grid(jnp.concatenate(parts, axis=-1))
        return (features, to_grid(x[:, prefix_count:])) if with_tokens else features

    @nn.nowrap
    def _make_tokens(self, patches: Float[Array, "b h w d"]) -> Float[Array, "b n d"]:
        """Returns the class token, the registers and the patches, with any position table added."""
        batch_size, grid_height, grid_width, _ = patches.shape
        init = nn.initializers.normal(0.02)
        prefix = self.param("class_token", init, (1, 1, self.width))
        if not self.rope_theta:
            positions = self.param("positions", init, (1, 1 + self.table_side**2, self.width))
            prefix += positions[:, :1]
            table = positions[0, 1:].reshape(self.table_side, self.table_side, self.width)
            if self.registers:  # these models resize with antialiasing, whose kernel is JAX's
                patches += jax.image.resize(table, patches.shape[1:], "cubic")
            else:
                patches += resize_positions(table, grid_height, grid_width, 0.1 if self.v2 else 0)
        if self.registers:
            registers = self.param("register_tokens", init, (1, self.registers, self.width))
            prefix = jnp.concatenate([prefix, registers], axis=1)
        patches = rearrange(patches, "b h w d -> b (h w) d")
        return jnp.concatenate([prefix.repeat(batch_size, axis=0), patches], axis=1)
