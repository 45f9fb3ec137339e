"""Runs a function on the valid part of a padded batch, inside one compiled program."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


def map_valid_chunks(
    function: Callable[[Any], Any], batch: Any, valid_count: Int[Array, ""], chunk_size: int
) -> Any:
    """Applies `function` to each chunk of `batch` that has one of its first `valid_count` examples.

    The other outputs are zero. Every chunk runs the same kernels, so an example's result does not
    depend on `valid_count`. `chunk_size` must divide the batch size.
    """
    compiled = jax.jit(function)  # so that the shapes and the loop share one trace
    batch_size = len(jax.tree.leaves(batch)[0])

    def get_chunk(index: int | Array) -> Any:
        slice_array = partial(
            jax.lax.dynamic_slice_in_dim, start_index=index * chunk_size, slice_size=chunk_size
        )
        return jax.tree.map(slice_array, batch)

    def process_chunk(index: Array, outputs: Any) -> Any:
        update_array = partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=index * chunk_size, axis=0
        )
        return jax.tree.map(update_array, outputs, compiled(get_chunk(index)))

    zeros = jax.tree.map(
        lambda x: jnp.zeros((batch_size, *x.shape[1:]), x.dtype),
        jax.eval_shape(compiled, get_chunk(0)),
    )
    return jax.lax.fori_loop(0, -(-valid_count // chunk_size), process_chunk, zeros)
