"""Training batches, as a pure function of the seed and the step."""

import os
from collections.abc import Generator, Iterable
from functools import lru_cache

import numpy as np
from jaxtyping import Int

from ocd.data.prefetch import map_with_prefetch
from ocd.data.views import Views

ORDER_STREAM, VIEW_STREAM = 0, 1  # separate streams of random numbers
THREAD_COUNT = min(os.cpu_count() or 1, 16)


@lru_cache(maxsize=4)
def _get_epoch_permutation(seed: int, epoch: int, image_count: int) -> Int[np.ndarray, " images"]:
    return np.random.default_rng([seed, ORDER_STREAM, epoch]).permutation(image_count)


def load_batch(
    views: Views, seed: int, batch_size: int, step: int, batch_indices: Iterable[int] | None = None
) -> dict[str, np.ndarray]:
    """Returns the global batch of `step`, which counts from 0, or only its `batch_indices`.

    A batch may span two epochs, so that no image is skipped.
    """
    entries = []
    rngs = []
    for batch_index in range(batch_size) if batch_indices is None else batch_indices:
        # With mirrored pairs, two consecutive examples share one position in the epoch.
        position, is_mirror = divmod(step * batch_size + batch_index, 1 + views.mirrored_pairs)
        epoch, offset = divmod(position, views.image_count)
        image_index = _get_epoch_permutation(seed, epoch, views.image_count)[offset]
        rng = np.random.default_rng([seed, VIEW_STREAM, position])
        entry = int(image_index * views.views_per_image + rng.integers(views.views_per_image))
        entries.append(entry ^ is_mirror)  # an entry's lowest bit is its flip
        rngs.append(rng)
    return views.load_batch(entries, rngs)


def iterate_batches(
    views: Views,
    seed: int,
    batch_size: int,
    steps: range,
    batch_indices: Iterable[int] | None = None,
) -> Generator[dict[str, np.ndarray]]:
    return map_with_prefetch(
        lambda step: load_batch(views, seed, batch_size, step, batch_indices), steps, THREAD_COUNT
    )
