"""CODA's contrastive alignment (section 4.3): its settings, hard negatives and loss."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from ocd.method.losses.objective import ModelOutputs, Scalar


@dataclass(frozen=True)
class Contrastive:
    weight: float  # λ_cl
    swap: float  # r, the probability that a slot is replaced by the partner's
    start: int  # the term is off for this many steps
    stop_gradient: bool
    one_in: int  # the negative pass uses 1 / one_in of the batch

    def is_enabled(self, step: int) -> bool:
        """Returns whether the term is enabled at `step`, which counts from 1."""
        return self.weight > 0 and step > self.start

    def subsample_batch(self, batch: Any, column: Int[Array, " b"] | None) -> Any:
        """Returns the examples of `batch` at `column`, `column + one_in`, and so on.

        A strided selection leaves every device an equal number of examples.
        """
        if self.one_in == 1:
            return batch

        def split_into_groups(x: Array) -> Array:
            return rearrange(x, "(n c) ... -> n c ...", c=self.one_in)

        take_column = jax.vmap(lambda group, columns: group[columns[0]])
        return jax.tree.map(
            lambda x: take_column(split_into_groups(x), split_into_groups(jnp.asarray(column))),
            batch,
        )


def swap_pairs(slots: Float[Array, "b k d"]) -> Float[Array, "b k d"]:
    """Exchanges the slots of images 2j and 2j + 1. Adjacent pairs survive batch sharding."""
    return rearrange(slots, "(j two) k d -> j two k d", two=2)[:, ::-1].reshape(slots.shape)


def make_hard_negatives(
    slots: Float[Array, "b k d"], swapped: Bool[Array, "b k"]
) -> Float[Array, "b k d"]:
    return jnp.where(swapped[..., None], swap_pairs(slots), slots)


def compute_contrastive_loss(outputs: ModelOutputs) -> Scalar:
    """Returns L_cl (equation 2): minus the decoder's error when it is given the hard negatives."""
    assert outputs.negative_error is not None
    return -outputs.negative_error.mean()
