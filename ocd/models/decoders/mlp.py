"""DINOSAUR's MLP decoder (Seitzer et al., 2023, section 3.2)."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ocd.models.denoisers.output import DenoiserOutput
from ocd.models.layers import Linear

POSITION_STD = 0.02


class MLPDecoder(nn.Module):
    """Decodes each slot at each position on its own, and mixes the results by predicted masks."""

    conditioning = "reconstruction"
    returns_masks = True

    output_shape: tuple[int, int, int]
    width: int
    depth: int  # the number of hidden layers
    dtype: DTypeLike = jnp.float32

    @staticmethod
    def read_config(section: Mapping[str, Any]) -> dict[str, Any]:
        return {name: section[name] for name in ("width", "depth")}

    @nn.compact
    def __call__(self, slots: Float[Array, "b k d"]) -> DenoiserOutput:
        height, width, channels = self.output_shape
        make_linear = partial(Linear, dtype=self.dtype, bias_init=nn.initializers.zeros)
        position_shape = height, width, slots.shape[-1]
        position = self.param("position", nn.initializers.normal(POSITION_STD), position_shape)

        # The first layer is affine, so it maps the slots and the positions before they are added.
        first_layer = make_linear(self.width, name="hidden_0")
        bias = first_layer(jnp.zeros(slots.shape[-1]))
        x = nn.relu(first_layer(slots)[:, :, None, None] + (first_layer(position) - bias))
        for index in range(1, self.depth):
            x = nn.relu(make_linear(self.width, name=f"hidden_{index}")(x))
        mask_logits = make_linear(1, name="mask")(x)[..., 0].astype(jnp.float32)
        masks = jax.nn.softmax(mask_logits, axis=1)

        # The output layer is affine and the masks sum to 1, so it runs once, after the mixing.
        mixed = (masks[..., None] * x).sum(axis=1)
        prediction = make_linear(channels, name="output")(mixed)
        return DenoiserOutput(prediction.astype(jnp.float32), masks)
