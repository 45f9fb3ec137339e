"""Slot Attention with the layers that DINOSAUR's code puts around it."""

import flax.linen as nn
from einops import rearrange
from jaxtyping import Array, Float

from ocd.models.layers import Linear, make_layer_norm
from ocd.models.slot_attention import SlotAttention


class DinosaurSlotAttention(SlotAttention):
    """Adds no position embedding, since a ViT's features have one, and has no output layers."""

    @nn.compact
    def embed_features(self, features: Float[Array, "b h w c"]) -> Float[Array, "b n s"]:
        zeros = nn.initializers.zeros
        x = make_layer_norm("feature_norm", self.dtype)(rearrange(features, "b h w c -> b (h w) c"))
        x = nn.relu(Linear(x.shape[-1], self.dtype, bias_init=zeros, name="feature_mlp_in")(x))
        x = Linear(self.size, self.dtype, bias_init=zeros, name="feature_mlp_out")(x)
        return make_layer_norm("input_norm")(x)

    def project_slots(self, slots: Float[Array, "b k s"]) -> Float[Array, "b k s"]:
        return slots
