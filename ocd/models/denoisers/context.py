"""A cross-attention denoiser's context tokens: slots, then registers (CODA, section 4.1)."""

from collections.abc import Callable

import flax.linen as nn
import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# Flax collections of activations that several passes can share.
PROJECTED = "projected"  # a context's keys and values, which no step of a sampler changes
PREFIX = "prefix"  # the UNet's layers before its first cross-attention, which no context changes


@flax.struct.dataclass
class Context:
    tokens: Float[Array, "b m d"]
    key_mask: Bool[Array, "b m"]


def make_context(
    slots: Float[Array, "b k d"],
    present: Bool[Array, "b k"],
    unconditional: Float[Array, "1 r d"],
    as_registers: bool,
    slots_replace_registers: bool = False,
) -> Context:
    """Returns `slots` followed by the `unconditional` tokens, with their key mask.

    The unconditional tokens are unmasked for an image with no `present` slot, or for every image if
    `as_registers`. With `slots_replace_registers`, each present slot masks one of them.
    """
    tokens = jnp.concatenate([slots, unconditional.repeat(len(slots), axis=0)], axis=1)
    present_count = present.sum(axis=1, keepdims=True)
    indices = jnp.arange(unconditional.shape[1])
    unconditional_mask = ((present_count == 0) | as_registers) & (
        indices >= present_count * slots_replace_registers
    )
    return Context(tokens, jnp.concatenate([present, unconditional_mask], axis=1))


def get_or_compute_variable[T](
    layer: nn.Module, collection: str, name: str, compute: Callable[[], T]
) -> T:
    """Returns the variable `name` if `collection` has it, and otherwise `compute()`.

    If `collection` is mutable, the result is stored there for later passes.
    """
    if layer.has_variable(collection, name):
        return layer.get_variable(collection, name)
    result = compute()
    if layer.is_mutable_collection(collection) and not layer.is_initializing():
        layer.put_variable(collection, name, result)
    return result
