"""Runs a predict function over a dataset in batches."""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Int

from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.data.views import Views
from ocd.errors import UserError
from ocd.inference.encoding import unbatch_outputs
from ocd.runtime.padding import PaddedBatch, split_into_padded_batches

# From a batch and its images' indices to the arrays that `predict.py` describes.
Predict = Callable[[dict[str, np.ndarray], Int[np.ndarray, " b"]], dict[str, np.ndarray]]


def sample_image_indices(views: Views, limit: int | None) -> Int[np.ndarray, " n"]:
    """Returns a fixed random sample, in which neighbours are seldom frames of one video."""
    image_indices = np.random.default_rng(0).permutation(views.image_count)
    return image_indices[~np.isin(image_indices, list(views.excluded))][:limit]


def iterate_predictions(
    predict: Predict,
    views: Views,
    image_indices: Int[np.ndarray, " n"],
    batch_size: int,
    thread_count: int = THREAD_COUNT,
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    def load_batch(indices: PaddedBatch) -> tuple[PaddedBatch, dict[str, np.ndarray]]:
        return indices, views.load_batch((indices.values * views.views_per_image).tolist())

    index_batches = split_into_padded_batches(image_indices, batch_size)
    for (indices, valid_count), batch in map_with_prefetch(load_batch, index_batches, thread_count):
        outputs = predict(batch, indices)
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise UserError("The model's outputs are not finite. Train with lower learning rates.")
        image_outputs = unbatch_outputs(outputs, valid_count)
        yield from zip(indices[:valid_count].tolist(), image_outputs, strict=True)
