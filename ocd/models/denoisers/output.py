"""What every decoder returns."""

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


@flax.struct.dataclass
class DenoiserOutput:
    """A decoder's outputs. XLA eliminates the computation of unused fields.

    Attributes:
        prediction: `[b, h, w, c]`, the shape of the target.
        masks: `[b, k, h, w]`, which sum to 1 over the slots.
        slot_predictions: `[b, k, h, w, c]`, each slot's prediction before they are mixed.
        cross_attention: For each layer, the weight of each context token, `[b, y, x, m]`.

    Example:
        >>> output = ocd.DenoiserOutput(prediction, masks)
    """

    prediction: Float[Array, "b h w c"]
    masks: Float[Array, "b k h w"] | None = None
    slot_predictions: Float[Array, "b k h w c"] | None = None
    cross_attention: tuple[Float[Array, "b _ _ m"], ...] = ()


def mix_predictions(
    slot_predictions: Float[Array, "b k _ _ _"],
    mask_logits: Float[Array, "b k _ _ _"],
    present: Bool[Array, "b k"] | None,
) -> tuple[Float[Array, "b k _ _ _"], Float[Array, "b _ _ _"]]:
    """Returns m̂ = softmax over the slots of m, and ε̂ = Σ m̂_i ε̂_i (CODiT's section 3.4)."""
    where = None if present is None else jnp.expand_dims(present, (2, 3, 4))
    masks = jax.nn.softmax(mask_logits, axis=1, where=where)
    return masks, (masks * slot_predictions).sum(axis=1)


def to_denoiser_output(output: DenoiserOutput | Float[Array, "b h w c"]) -> DenoiserOutput:
    """A decoder may return its prediction alone, and in any floating-point type."""
    output = output if isinstance(output, DenoiserOutput) else DenoiserOutput(output)
    return jax.tree.map(lambda array: array.astype(jnp.float32), output)
