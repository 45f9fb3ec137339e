"""Pads batches to a fixed size, so that a jitted function compiles once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped


class PaddedBatch(NamedTuple):
    values: Shaped[np.ndarray, "b ..."]
    valid_count: int  # `values[valid_count:]` is padding


def take_padded_batch(
    values: Shaped[np.ndarray, "n ..."], batch_size: int, start: int = 0
) -> Shaped[np.ndarray, "b ..."]:
    """Returns `batch_size` rows of `values` from index `start`, wrapping around to index 0.

    The padding is real data, not zeros, because evaluation exchanges slots between adjacent rows.
    """
    return values.take(range(start, start + batch_size), axis=0, mode="wrap")


def split_into_padded_batches(
    values: Shaped[np.ndarray, "n ..."], batch_size: int
) -> Iterator[PaddedBatch]:
    """Yields consecutive batches of `batch_size` rows. Only the last can contain padding."""
    for start in range(0, len(values), batch_size):
        valid_count = min(batch_size, len(values) - start)
        yield PaddedBatch(take_padded_batch(values, batch_size, start), valid_count)
