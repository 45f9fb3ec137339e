"""The two DiT denoisers. Layers have the names of those in ocd/models."""

from typing import Any, NamedTuple

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from ocd.pytorch.backbones import compute_attention


class DenoiserOutput(NamedTuple):
    prediction: Float[Tensor, "b c h w"]
    masks: Float[Tensor, "b k h w"] | None = None  # from a per-slot denoiser only


def mix_slot_outputs(
    outputs: Float[Tensor, "b k c+1 h w"], present: Bool[Tensor, "b k"]
) -> DenoiserOutput:
    """Returns the mask-weighted sum of `outputs`, whose last channel is each slot's mask logit."""
    masks = outputs[:, :, -1].masked_fill(~present[..., None, None], -torch.inf).softmax(dim=1)
    return DenoiserOutput((masks[:, :, None] * outputs[:, :, :-1]).sum(dim=1), masks)


def embed_sinusoidal(x: Tensor, size: int, period: float = 10_000) -> Float[Tensor, "*b size"]:
    angles = x[..., None] * period ** -(torch.arange(size // 2, device=x.device) / (size // 2))
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _apply_modulation(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Modulation(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, count * width)
        self.count = count

    def forward(self, condition: Float[Tensor, "b d"]) -> tuple[Float[Tensor, "b 1 d"], ...]:
        return self.linear(F.silu(condition))[:, None].chunk(self.count, dim=-1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, context_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = Modulation(width, 6)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp_in, self.mlp_out = nn.Linear(width, hidden), nn.Linear(hidden, width)
        if context_size:
            self.cross_norm = nn.LayerNorm(width, 1e-6)
            self.cross_query, self.cross_out = nn.Linear(width, width), nn.Linear(width, width)
            self.cross_key, self.cross_value = (nn.Linear(context_size, width) for _ in range(2))

    def forward(
        self, x: Float[Tensor, "b n d"], condition: Float[Tensor, "b d"], *context: Tensor
    ) -> Float[Tensor, "b n d"]:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)
        y = _apply_modulation(x, shift, scale)
        x = x + gate * self.out(
            compute_attention(self.query(y), self.key(y), self.value(y), self.heads)
        )
        if context:
            tokens, key_mask = context
            q, k, v = (
                self.cross_query(self.cross_norm(x)),
                self.cross_key(tokens),
                self.cross_value(tokens),
            )
            x = x + self.cross_out(compute_attention(q, k, v, self.heads, key_mask))
        y = F.gelu(self.mlp_in(_apply_modulation(x, mlp_shift, mlp_scale)), approximate="tanh")
        return x + mlp_gate * self.mlp_out(y)


class DiT(nn.Module):
    def __init__(
        self,
        channels: int,
        outputs: int,
        context_size: int,
        width: int,
        depth: int,
        heads: int,
        patch: int,
        mlp_ratio: int,
        position_period: float,
    ) -> None:
        super().__init__()
        self.width, self.depth, self.patch, self.period = width, depth, patch, position_period
        self.patch_embedding = nn.Linear(patch**2 * channels, width)
        time = {"mlp_in": nn.Linear(256, width), "mlp_out": nn.Linear(width, width)}
        self.time_embedding = nn.ModuleDict(time)
        for index in range(depth):
            self.add_module(f"block_{index}", Block(width, heads, mlp_ratio * width, context_size))
        final_layers = {
            "modulation": Modulation(width, 2),
            "linear": nn.Linear(width, patch**2 * outputs),
        }
        self.final = nn.ModuleDict(final_layers)

    def embed_inputs(
        self, noisy: Float[Tensor, "b c h w"], t: Int[Tensor, " b"]
    ) -> tuple[Float[Tensor, "b n d"], Float[Tensor, "b d"]]:
        x = rearrange(noisy, "b c (h y) (w x) -> b h w (y x c)", y=self.patch, x=self.patch)
        grid = torch.meshgrid(
            *(torch.arange(n, device=x.device) for n in x.shape[1:3]), indexing="ij"
        )
        positions = torch.cat(
            [embed_sinusoidal(axis, self.width // 2, self.period) for axis in grid], -1
        )
        time = F.silu(self.time_embedding["mlp_in"](embed_sinusoidal(t, 256).to(x)))
        x = self.patch_embedding(x) + positions.to(x)
        return x.flatten(1, 2), self.time_embedding["mlp_out"](time)

    def apply_blocks(
        self, x: Float[Tensor, "b n d"], condition: Float[Tensor, "b d"], *context: Tensor
    ) -> Float[Tensor, "b n o"]:
        for index in range(self.depth):
            x = self.get_submodule(f"block_{index}")(x, condition, *context)
        return self.final["linear"](_apply_modulation(x, *self.final["modulation"](condition)))


class CompositionalDiT(DiT):
    """CODiT's denoiser: one pass per slot, with the outputs weighted by its predicted masks."""

    def __init__(self, channels: int, slot_size: int, **sizes: Any) -> None:
        super().__init__(channels, channels + 1, 0, **sizes)
        self.slot_embedding = nn.Linear(slot_size, self.width)

    def forward(
        self,
        noisy: Float[Tensor, "b c h w"],
        t: Int[Tensor, " b"],
        slots: Float[Tensor, "b k s"],
        present: Bool[Tensor, "b k"],
    ) -> DenoiserOutput:
        x, time = self.embed_inputs(noisy, t)
        condition = (time[:, None] + self.slot_embedding(slots)).flatten(0, 1)
        x = self.apply_blocks(repeat(x, "b n d -> (b k) n d", k=slots.shape[1]), condition)
        sizes = {
            "b": len(noisy),
            "h": noisy.shape[2] // self.patch,
            "y": self.patch,
            "x": self.patch,
        }
        return mix_slot_outputs(
            rearrange(x, "(b k) (h w) (c y x) -> b k c (h y) (w x)", **sizes), present
        )


class CrossAttentionDiT(DiT):
    def __init__(self, channels: int, slot_size: int, **sizes: Any) -> None:
        super().__init__(channels, channels, slot_size, **sizes)

    def forward(
        self,
        noisy: Float[Tensor, "b c h w"],
        t: Int[Tensor, " b"],
        tokens: Float[Tensor, "b m s"],
        key_mask: Bool[Tensor, "b m"],
    ) -> DenoiserOutput:
        x = self.apply_blocks(*self.embed_inputs(noisy, t), tokens, key_mask)
        sizes = {"h": noisy.shape[2] // self.patch, "y": self.patch, "x": self.patch}
        return DenoiserOutput(rearrange(x, "b (h w) (y x c) -> b c (h y) (w x)", **sizes))
