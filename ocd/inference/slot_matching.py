"""Renumbers a frame's slots after those of the previous frame, for `encode(start=scene)`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ocd.models.slot_attention import Slots


def reorder_slots(slots: Slots, reference_masks: Float[Array, "b k h w"]) -> Slots:
    """Returns `slots` in the order that maximizes their masks' total IoU with the reference."""

    def reorder_image(image_slots: Slots, masks: Float[Array, "k h w"]) -> Slots:
        order = _match_masks(masks, image_slots.attention)
        return jax.tree.map(lambda values: values[order], image_slots)

    return jax.vmap(reorder_image)(slots, reference_masks)


def _match_masks(first: Float[Array, "k h w"], second: Float[Array, "k h w"]) -> Int[Array, " k"]:
    """Returns the index in `second` that is assigned to each mask of `first`."""
    from optax.assignment import hungarian_algorithm  # slow to import

    intersections = jnp.einsum("ihw,jhw->ij", first, second)
    unions = first.sum(axis=(1, 2))[:, None] + second.sum(axis=(1, 2)) - intersections
    rows, columns = hungarian_algorithm(-intersections / unions.clip(1e-6))
    return columns[jnp.argsort(rows)]
