"""The objective: a weighted sum of named terms, each a function of one `ModelOutputs`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Float

Scalar = Float[Array, ""]


@flax.struct.dataclass
class ModelOutputs:
    """What a loss term reads, as `outputs.slots` or `outputs["slots"]`.

    The arrays cover one microbatch, so a term should be a mean over the images.

    Attributes:
        features: The slot module's input, `[b, y, x, c]`.
        slots: `[b, k, d]`.
        attention: `[b, k, y, x]`, which sums to 1 over the slots.
        prediction: The decoder's output, `[b, h, w, c]`.
        target: What the decoder should output: the noise, the velocity or the clean latents.
        masks: The decoder's masks, `[b, k, h, w]`, or None.

    Example:
        >>> def compute_norm_loss(outputs):
        ...     return (outputs.slots**2).mean()
    """

    features: Float[Array, "b y x c"]
    slots: Float[Array, "b k d"]
    attention: Float[Array, "b k y x"]
    prediction: Float[Array, "b h w l"]
    target: Float[Array, "b h w l"]
    masks: Float[Array, "b k h w"] | None = None
    # These exist only with the built-in terms that read them.
    negative_error: Float[Array, " n"] | None = None
    unconditional_prediction: Float[Array, "b h w l"] | None = None
    slot_inputs: Float[Array, "b n c"] | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(frozen=True)
class LossTerm:
    function: Callable[..., Scalar]
    weight: float = 1.0
    kwargs: dict[str, Any] = field(default_factory=dict)

    def compute_value(self, outputs: ModelOutputs) -> Scalar:
        return self.function(outputs, **self.kwargs)


def sum_terms(terms: Mapping[str, LossTerm], values: Mapping[str, Scalar]) -> Scalar:
    """Returns the weighted sum of `values`, in their order."""
    weighted = [terms[key].weight * value.astype(jnp.float32) for key, value in values.items()]
    return sum(weighted[1:], start=weighted[0])
