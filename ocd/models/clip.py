"""CLIP's text encoder (Radford et al., 2021), in float32. Names are transformers'."""

import flax.linen as nn
from jaxtyping import Array, Float, Int

from ocd.models.attention.dot_product import compute_attention
from ocd.models.layers import Linear, make_layer_norm


class Block(nn.Module):
    heads: int
    hidden: int

    @nn.compact
    def __call__(self, x: Float[Array, "b n d"]) -> Float[Array, "b n d"]:
        width = x.shape[-1]
        y = make_layer_norm("layer_norm1")(x)
        q, k, v = (Linear(width, name=f"self_attn.{name}_proj")(y) for name in "qkv")
        x += Linear(width, name="self_attn.out_proj")(
            compute_attention(q, k, v, self.heads, causal=True)
        )
        y = Linear(self.hidden, name="mlp.fc1")(make_layer_norm("layer_norm2")(x))
        return x + Linear(width, name="mlp.fc2")(y * nn.sigmoid(1.702 * y))  # the "quick" GELU


class TextEncoder(nn.Module):
    width: int
    depth: int
    heads: int
    hidden: int
    vocabulary: int
    length: int

    @nn.compact
    def __call__(self, tokens: Int[Array, "b n"]) -> Float[Array, "b n d"]:
        token_embedding = nn.Embed(self.vocabulary, self.width, name="embeddings.token_embedding")
        position_embedding = nn.Embed(self.length, self.width, name="embeddings.position_embedding")
        x = token_embedding(tokens) + position_embedding.embedding[: tokens.shape[1]]
        for index in range(self.depth):
            x = Block(self.heads, self.hidden, name=f"encoder.layers.{index}")(x)
        return make_layer_norm("final_layer_norm")(x)
