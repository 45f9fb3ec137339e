"""The random values of a training step, which the loss takes as arrays."""

from dataclasses import replace

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ocd.diffusion.objectives import Latents


@flax.struct.dataclass
class RandomInputs:
    """All the random values of one training step."""

    slot_noise: Float[Array, "b k s"]
    t: Int[Array, " b"]
    noise: Latents
    vae_noise: Latents
    dropped: Bool[Array, " b"]  # conditioning dropout: these images' slots are masked
    swapped: Bool[Array, "b k"]  # the negative pass takes these slots from the partner image
    column: Int[Array, " b"] | None = None  # for `Contrastive.subsample_batch`; all equal


def disable_dropout(random_inputs: RandomInputs, **changes: Array) -> RandomInputs:
    return replace(random_inputs, dropped=jnp.zeros_like(random_inputs.dropped), **changes)
