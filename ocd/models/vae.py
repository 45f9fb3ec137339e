"""Stable Diffusion's autoencoder (Rombach et al., 2022). Names are diffusers'."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ocd.models.layers import Conv, GroupNorm
from ocd.models.resnet import ResnetBlock, SelfAttention, Upsample

EPSILON = 1e-6


class Vae(nn.Module):
    widths: tuple[int, ...]
    depth: int
    groups: int
    channels: int
    scale: float  # gives the latents about unit variance
    dtype: DTypeLike = jnp.float32

    @property
    def stride(self) -> int:
        return 2 ** (len(self.widths) - 1)

    def __call__(self, images: Float[Array, "b H W 3"]) -> Float[Array, "b H W 3"]:
        """Reconstructs images from the posterior's mean."""
        return self.decode(self.scale * self.encode(images)[..., : self.channels])

    @nn.compact
    def encode(self, images: Float[Array, "b H W 3"]) -> Float[Array, "b h w 2*c"]:
        """Returns the posterior's means, then its log-variances, for `images` in [-1, 1]."""
        x = Conv(self.widths[0], 3, self.dtype, name="encoder.conv_in")(images)
        for level, width in enumerate(self.widths):
            block = f"encoder.down_blocks.{level}"
            for index in range(self.depth):
                x = self._make_resnet(width, f"{block}.resnets.{index}")(x)
            if level < len(self.widths) - 1:
                name = f"{block}.downsamplers.0.conv"
                x = Conv(width, 3, self.dtype, stride=2, padding=(0, 1), name=name)(x)
        x = self._apply_output_layers(
            self._apply_mid_block(x, "encoder"), 2 * self.channels, "encoder"
        )
        return Conv(2 * self.channels, 1, name="quant_conv")(x)

    def sample_posterior(
        self, moments: Float[Array, "b h w 2*c"], noise: Float[Array, "b h w c"]
    ) -> Float[Array, "b h w c"]:
        mean, log_variance = jnp.split(moments, 2, axis=-1)
        return self.scale * (mean + jnp.exp(log_variance.clip(-30, 20) / 2) * noise)

    @nn.compact
    def decode(self, latents: Float[Array, "b h w c"]) -> Float[Array, "b H W 3"]:
        x = Conv(self.channels, 1, name="post_quant_conv")(latents / self.scale)
        x = self._apply_mid_block(
            Conv(self.widths[-1], 3, self.dtype, name="decoder.conv_in")(x), "decoder"
        )
        for level, width in enumerate(reversed(self.widths)):
            block = f"decoder.up_blocks.{level}"
            for index in range(self.depth + 1):
                x = self._make_resnet(width, f"{block}.resnets.{index}")(x)
            if level < len(self.widths) - 1:
                x = Upsample(self.dtype, name=f"{block}.upsamplers.0")(x)
        return self._apply_output_layers(x, 3, "decoder").astype(jnp.float32)

    @nn.nowrap
    def _make_resnet(self, width: int, name: str) -> ResnetBlock:
        return ResnetBlock(width, self.groups, EPSILON, self.dtype, name=name)

    @nn.nowrap
    def _apply_mid_block(self, x: Float[Array, "b h w c"], prefix: str) -> Float[Array, "b h w c"]:
        x = self._make_resnet(x.shape[-1], f"{prefix}.mid_block.resnets.0")(x)
        name = f"{prefix}.mid_block.attentions.0"
        x = SelfAttention(1, self.groups, EPSILON, self.dtype, name=name)(x)
        return self._make_resnet(x.shape[-1], f"{prefix}.mid_block.resnets.1")(x)

    @nn.nowrap
    def _apply_output_layers(
        self, x: Float[Array, "b h w i"], channels: int, prefix: str
    ) -> Float[Array, "b h w o"]:
        x = nn.silu(GroupNorm(self.groups, EPSILON, name=f"{prefix}.conv_norm_out")(x))
        return Conv(channels, 3, self.dtype, name=f"{prefix}.conv_out")(x)
