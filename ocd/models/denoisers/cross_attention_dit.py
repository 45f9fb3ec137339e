"""A DiT that reads all the slots through cross-attention: CODiT's "DiT-CA" ablation."""

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from ocd.models.denoisers import dit
from ocd.models.denoisers.context import Context
from ocd.models.denoisers.output import DenoiserOutput


class CrossAttentionDiT(dit.DiT):
    conditioning = "context"
    returns_cross_attention = True
    has_pytorch_port = True

    @nn.compact
    def __call__(
        self, noisy: Float[Array, "b h w c"], t: Int[Array, " b"], context: Context
    ) -> DenoiserOutput:
        patch = self.patch
        grid_height = noisy.shape[1] // patch
        x, time = self.embed_inputs(noisy, t)
        attention_maps = []
        for index in range(self.depth):
            x, attention_weights = self.make_block(index)(x, time, context)
            assert attention_weights is not None
            attention_maps.append(
                rearrange(attention_weights, "b (h w) m -> b h w m", h=grid_height)
            )
        x = dit.FinalLayer(patch**2 * noisy.shape[-1], self.dtype, name="final")(x, time)
        x = rearrange(x, "b (h w) (y x c) -> b (h y) (w x) c", h=grid_height, y=patch, x=patch)
        return DenoiserOutput(x.astype(jnp.float32), cross_attention=tuple(attention_maps))
