"""Classifier-free guidance, and CODiT's spatial form of it."""

import jax
from jaxtyping import Array, Float

from ocd.diffusion.objectives import Latents


def apply_classifier_free_guidance(
    conditional: Latents, unconditional: Latents, guidance: float | Float[Array, ""]
) -> Latents:
    """Returns the guided prediction (Ho and Salimans, 2022); `conditional` if `guidance` is 1."""
    return unconditional + guidance * (conditional - unconditional)


def compute_spatial_guidance(
    slot_predictions: Float[Array, "b #k h w c"],
    masks: Float[Array, "b k h w"],
    unconditional: Latents,
    emphasis: Float[Array, "b k"],
) -> Latents:
    """Returns the term that CODiT's section 4.2 adds to the prediction.

    The term is w_i (ε̂_i - ε̂_∅) where mask i is largest, with w = `emphasis`.
    """
    hard_masks = jax.nn.one_hot(masks.argmax(axis=1), masks.shape[1], axis=1)
    weights = emphasis[..., None, None] * hard_masks
    return (weights[..., None] * (slot_predictions - unconditional[:, None])).sum(axis=1)
