"""Scores a directory of masks that any method wrote."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from ocd.data.dataset import Dataset
from ocd.data.images import read_mask, read_stored_mask_shape
from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.data.sources.mask_directory import find_masks
from ocd.data.transforms import crop_mask_center
from ocd.errors import UserError
from ocd.evaluation.segmentation.protocol import Scores, load_ground_truth, score_image
from ocd.outputs.hashing import hash_file
from ocd.storage import hash_json


def score_mask_directory(directory: Path, dataset: Dataset, size: int) -> dict[str, Scores]:
    """Returns scores by image name. Each image needs a PNG mask of itself or of its centre crop."""
    names = dataset.list_image_names()
    paths = find_masks(directory, names, allow_unmatched=True)

    def score_mask(index: int) -> Scores:
        example = dataset.records[index]
        shape = read_stored_mask_shape(example["instances"])
        predicted = crop_predicted_mask(read_mask(paths[index]), paths[index], shape, size)
        return score_image(load_ground_truth(example, size), predicted)

    scores = map_with_prefetch(score_mask, range(len(names)), THREAD_COUNT)
    return dict(
        zip(names, tqdm(scores, "score", len(names), leave=False, disable=None), strict=True)
    )


def crop_predicted_mask(
    mask: Int[np.ndarray, "h w"], path: Path, image_shape: tuple[int, ...], size: int
) -> Int[np.ndarray, "s s"]:
    """Raises `UserError` unless `mask`, which was read from `path`, fits its image."""
    if mask.shape != image_shape and mask.shape[0] != mask.shape[1]:
        raise UserError(
            f"{path} is {mask.shape[1]} x {mask.shape[0]}. It should have its image's size, "
            f"{image_shape[1]} x {image_shape[0]}, or be a square centre crop."
        )
    return crop_mask_center(mask, size)


def describe_masks(directory: Path, names: list[str], size: int) -> dict[str, Any]:
    """The fingerprint differs for another directory, and for other masks in the same one."""
    hashes = [hash_file(path) for path in find_masks(directory, names, allow_unmatched=True)]
    return {
        "masks": directory.resolve().name,
        "masks_fingerprint": hash_json(str(directory.resolve()), hashes),
        "score_size": size,
    }
