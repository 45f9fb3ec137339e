"""CODiT's UNet backbone and per-slot UNet, under the names of diffusers' `UNet2DModel`."""

import math
from typing import Any

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from ocd.pytorch.backbones import compute_attention
from ocd.pytorch.dit import DenoiserOutput, embed_sinusoidal, mix_slot_outputs


class ResnetBlock(nn.Module):
    def __init__(self, inputs: int, width: int, groups: int, time_size: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, inputs), _make_conv(inputs, width)
        self.norm2, self.conv2 = nn.GroupNorm(groups, width), _make_conv(width, width)
        self.time_emb_proj = nn.Linear(time_size, width) if time_size else None
        self.conv_shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, x: Float[Tensor, "b i h w"], time: Tensor | None) -> Float[Tensor, "b o h w"]:
        y = self.conv1(F.silu(self.norm1(x)))
        if self.time_emb_proj:
            y = y + self.time_emb_proj(F.silu(time))[..., None, None]
        return self.conv_shortcut(x) + self.conv2(F.silu(self.norm2(y)))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, groups: int) -> None:
        super().__init__()
        self.heads = heads
        self.group_norm = nn.GroupNorm(groups, width)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Float[Tensor, "b c h w"]) -> Float[Tensor, "b c h w"]:
        y = rearrange(self.group_norm(x), "b c h w -> b (h w) c")
        y = self.to_out(compute_attention(self.to_q(y), self.to_k(y), self.to_v(y), self.heads))
        return x + y.mT.reshape(x.shape)


class PlainUNet(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, time_size: int, widths: list[int], depth: int, heads: int
    ) -> None:
        super().__init__()
        width = widths[0]
        groups = math.gcd(32, width // 2)
        skips = [width]

        def make_level(
            sizes: list[tuple[int, int]], **extra_layers: list[nn.Module]
        ) -> nn.ModuleDict:
            parts = {
                "resnets": [ResnetBlock(*pair, groups, time_size) for pair in sizes]
            } | extra_layers
            return nn.ModuleDict({name: nn.ModuleList(layers) for name, layers in parts.items()})

        def make_resamplers(enabled: bool, stride: int) -> list[nn.Module]:
            return [nn.ModuleDict({"conv": _make_conv(width, width, stride)})] if enabled else []

        self.conv_in = _make_conv(inputs, width)
        self.down_blocks, self.up_blocks = nn.ModuleList(), nn.ModuleList()
        for index, level_width in enumerate(widths):
            sizes = [(width, width := level_width) for _ in range(depth)]
            has_downsampler = index < len(widths) - 1
            self.down_blocks.append(
                make_level(sizes, downsamplers=make_resamplers(has_downsampler, 2))
            )
            skips += [width] * (depth + has_downsampler)
        self.mid_block = make_level(
            2 * [(width, width)], attentions=[SelfAttention(width, heads, groups)]
        )
        for index, level_width in reversed(list(enumerate(widths))):
            sizes = [(width + skips.pop(), width := level_width) for _ in range(depth + 1)]
            self.up_blocks.append(make_level(sizes, upsamplers=make_resamplers(index > 0, 1)))
        self.conv_norm_out, self.conv_out = nn.GroupNorm(groups, width), _make_conv(width, outputs)

    def run_unet(
        self, x: Float[Tensor, "b i h w"], time: Tensor | None
    ) -> Float[Tensor, "b o h w"]:
        skips = [x := self.conv_in(x)]
        for block in self.down_blocks:
            skips += [x := resnet(x, time) for resnet in block["resnets"]]
            skips += [x := sampler["conv"](x) for sampler in block["downsamplers"]]
        first, second = self.mid_block["resnets"]
        x = second(self.mid_block["attentions"][0](first(x, time)), time)
        for block in self.up_blocks:
            for resnet in block["resnets"]:
                x = resnet(torch.cat([x, skips.pop()], dim=1), time)
            for sampler in block["upsamplers"]:
                x = sampler["conv"](F.interpolate(x, scale_factor=2))
        return self.conv_out(F.silu(self.conv_norm_out(x)))


class UNetBackbone(PlainUNet):
    def __init__(self, patch: int, widths: list[int], **sizes: Any) -> None:
        super().__init__(widths[0], widths[0], 0, widths, **sizes)
        self.patch = patch
        self.stem = nn.Conv2d(3, widths[0], patch, patch)

    def forward(self, images: Float[Tensor, "b 3 H W"]) -> Float[Tensor, "b d h w"]:
        return self.run_unet(self.stem(images), None)


class CompositionalUNet(PlainUNet):
    def __init__(self, channels: int, slot_size: int, widths: list[int], **sizes: Any) -> None:
        size = 4 * widths[0]
        super().__init__(channels, channels + 1, size, widths, **sizes)
        time = {"linear_1": nn.Linear(widths[0], size), "linear_2": nn.Linear(size, size)}
        self.time_embedding, self.slot_embedding = nn.ModuleDict(time), nn.Linear(slot_size, size)

    def forward(
        self,
        noisy: Float[Tensor, "b c h w"],
        t: Int[Tensor, " b"],
        slots: Float[Tensor, "b k s"],
        present: Bool[Tensor, "b k"],
    ) -> DenoiserOutput:
        first, second = self.time_embedding.values()
        time = second(F.silu(first(embed_sinusoidal(t, first.in_features).to(noisy))))
        condition = (time[:, None] + self.slot_embedding(slots)).flatten(0, 1)
        x = self.run_unet(repeat(noisy, "b c h w -> (b k) c h w", k=slots.shape[1]), condition)
        return mix_slot_outputs(x.unflatten(0, slots.shape[:2]), present)


def _make_conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)
