"""The ViT and the small CNN. Layers have the names of those in ocd/models."""

from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional as F

from ocd.config.backbone_features import parse_features


def compute_attention(
    query: Float[Tensor, "b n d"],
    key: Float[Tensor, "b m d"],
    value: Float[Tensor, "b m d"],
    heads: int,
    key_mask: Bool[Tensor, "b m"] | None = None,
) -> Float[Tensor, "b n d"]:
    q, k, v = (rearrange(x, "b n (h d) -> b h n d", h=heads) for x in (query, key, value))
    mask = None if key_mask is None else key_mask[:, None, None]
    return rearrange(F.scaled_dot_product_attention(q, k, v, mask), "b h n d -> b n (h d)")


class SmallCNN(nn.Module):
    def __init__(self, width: int, kernels: list[int]) -> None:
        super().__init__()
        for index, size in enumerate(kernels):
            conv = nn.Conv2d(width if index else 3, width, size, padding="same")
            self.add_module(f"conv_{index}", conv)

    def forward(self, x: Float[Tensor, "b 3 h w"]) -> Float[Tensor, "b d h w"]:
        for index, conv in enumerate(self.children()):
            x = conv(F.relu(x) if index else x)
        return x


def apply_rotary_embedding(
    x: Float[Tensor, "b n width"], angles: Float[Tensor, "n d/2"]
) -> Float[Tensor, "b n width"]:
    first, second = x.unflatten(-1, (-1, 2, angles.shape[-1])).unbind(-2)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -2).flatten(2)


class ViTBlock(nn.Module):
    def __init__(
        self, width: int, heads: int, hidden: int, scaled: bool, gated: bool, epsilon: float
    ) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(width, epsilon) for _ in range(2))
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp_in, self.mlp_out = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.mlp_gate = nn.Linear(width, hidden) if gated else None
        scales: Any = (nn.Parameter(torch.ones(width)) if scaled else 1 for _ in range(2))
        self.attention_scale, self.mlp_scale = scales

    def forward(
        self, x: Float[Tensor, "b n d"], angles: Float[Tensor, "n a"] | None
    ) -> tuple[Float[Tensor, "b n d"], Float[Tensor, "b n d"]]:
        """Returns the tokens, and the attention's keys before they are rotated by `angles`."""
        y = self.attention_norm(x)
        q = self.query(y)
        k = keys = self.key(y)
        if angles is not None:
            q, k = apply_rotary_embedding(q, angles), apply_rotary_embedding(k, angles)
        x = x + self.attention_scale * self.out(compute_attention(q, k, self.value(y), self.heads))
        y = self.mlp_norm(x)
        y = F.silu(self.mlp_gate(y)) * self.mlp_in(y) if self.mlp_gate else F.gelu(self.mlp_in(y))
        return x + self.mlp_scale * self.mlp_out(y), keys


class ViT(nn.Module):
    """Takes normalized images. ocd/models/backbones/vit.py describes the arguments."""

    def __init__(
        self,
        width: int,
        depth: int,
        heads: int,
        mlp_ratio: int,
        patch: int,
        table_side: int,
        v2: bool,
        epsilon: float,
        registers: int = 0,
        rope_theta: float = 0,
        gated_mlp: bool = False,
        features: str = "tokens",
    ) -> None:
        super().__init__()
        self.patch = patch
        self.table_side = table_side
        self.v2 = v2
        self.rope_theta = rope_theta
        self.head_size = width // heads
        self.features = parse_features(features, depth)
        self.patch_embedding = nn.Conv2d(3, width, patch, patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.register_tokens = nn.Parameter(torch.zeros(1, registers, width)) if registers else None
        if not rope_theta:
            self.positions = nn.Parameter(torch.zeros(1, 1 + table_side**2, width))
        for index in range(depth):
            block = ViTBlock(width, heads, mlp_ratio * width, v2, gated_mlp, epsilon)
            self.add_module(f"block_{index}", block)
        self.norm = nn.LayerNorm(width, epsilon)

    def forward(self, images: Float[Tensor, "b 3 H W"]) -> Float[Tensor, "b d h w"]:
        x = self.patch_embedding(images)
        grid = x.shape[2:]
        prefix = self.class_token
        if not self.rope_theta:
            x = x + self._resize_positions(grid)
            prefix = prefix + self.positions[:, :1]
        if self.register_tokens is not None:
            prefix = torch.cat([prefix, self.register_tokens], dim=1)
        x = torch.cat([prefix.expand(len(x), -1, -1), x.flatten(2).mT], dim=1)
        prefix_count = prefix.shape[1]
        angles = None
        if self.rope_theta:
            angles = F.pad(self._compute_rotary_angles(grid), (0, 0, prefix_count, 0)).to(x)

        outputs = {}
        for index in range(1 + max(index for _, index in self.features)):
            x, outputs["keys", index] = self.get_submodule(f"block_{index}")(x, angles)
            outputs["tokens", index] = x
        outputs["normalized_tokens", index] = self.norm(x)
        parts = [outputs[feature][:, prefix_count:] for feature in self.features]
        if len(parts) > 1:
            parts = [part / part.square().mean(-1, keepdim=True).sqrt() for part in parts]
        return torch.cat(parts, dim=-1).mT.unflatten(2, grid)

    def _resize_positions(self, grid: torch.Size) -> Float[Tensor, "1 d h w"]:
        table = rearrange(self.positions[:, 1:], "1 (h w) d -> 1 d h w", h=self.table_side)
        if grid == table.shape[2:]:
            return table
        has_registers = self.register_tokens is not None
        if self.v2 and not has_registers:  # as in Meta's code
            factors = [(size + 0.1) / self.table_side for size in grid]
            return F.interpolate(table, scale_factor=factors, mode="bicubic")
        return F.interpolate(table, grid, mode="bicubic", antialias=has_registers)

    def _compute_rotary_angles(self, grid: torch.Size) -> Float[Tensor, "n d/2"]:
        centers = torch.cartesian_prod(*((2 * torch.arange(size) + 1) / size - 1 for size in grid))
        frequencies = 2 * torch.pi * self.rope_theta ** -torch.arange(0, 1, 4 / self.head_size)
        return (centers[..., None] * frequencies).flatten(1)
