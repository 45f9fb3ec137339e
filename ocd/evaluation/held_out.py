"""Selects the images that an evaluation may score: those that the model was not trained on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ml_collections import ConfigDict

from ocd.checkpoints.loader import ModelLoader
from ocd.config.validation import require_condition
from ocd.data.builder import Builder
from ocd.data.dataset import Dataset
from ocd.data.datasets import check_folder_dataset_files, get_default_split, resolve_split
from ocd.data.training_images import TrainingImages
from ocd.data.training_split import (
    find_training_split,
    may_have_used_folder_dataset,
    recover_training_images,
)
from ocd.evaluation.results import UNVERIFIED

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exclusion:
    indices: frozenset[int] = frozenset()  # of the split's images that the model was trained on
    held_out: bool | None = True  # whether the other images are; None if that is unknown


def choose_split(loader: ModelLoader, data: ConfigDict, requested_split: str | None) -> str:
    """Returns the split to score: by default the smallest with every held-out image of `data`."""
    fingerprint = loader.training_images.fingerprint
    if get_default_split(data) == "all" and find_training_split(fingerprint, data):
        return requested_split or "val"
    check_folder_dataset_files(data)
    return resolve_split(data, requested_split)


def load_training_images(
    loader: ModelLoader, data: ConfigDict, builder: Builder, requested_split: str | None
) -> TrainingImages:
    """Returns the model's record, recovering it from the training files if it has none.

    Raises `UserError` if the record is needed to split `data` and cannot be recovered.
    """
    images, has_own_splits = loader.training_images, get_default_split(data) != "all"
    if images.hashes is not None or not images.fingerprint:
        return images
    if builder.split == "train" or builder.is_generated:
        return images
    if training_split := find_training_split(images.fingerprint, loader.config.data, data):
        same_dataset = (training_split.name, training_split.root) == (builder.name, builder.root)
        if has_own_splits and same_dataset and builder.name != "folder":
            return images  # the splits are disjoint, and COCO's training split is slow to build
        return recover_training_images(training_split, loader.config)
    in_training_directory = _is_either_path_nested(data.dir, loader.config.data.dir)
    if has_own_splits:
        may_leak = in_training_directory and may_have_used_folder_dataset(loader.config.data)
    else:
        may_leak = requested_split != "all" and bool(requested_split or in_training_directory)
    alternative = (
        "" if has_own_splits else ", or --split=all to score every image, trained on or not"
    )
    require_condition(
        not may_leak,
        f"{loader.files.name} has no record of its training images, and {data.dir} is not the "
        "unchanged directory that it was trained on, so its held-out images are unknown. Give "
        f"--data with the original directory or with new images{alternative}.",
    )
    return images


def find_exclusion(images: TrainingImages, builder: Builder, dataset: Dataset) -> Exclusion:
    """Finds `images` in `dataset`, the build of `builder`. A training split is scored whole."""
    if builder.split == "train":
        return Exclusion(held_out=False)
    if builder.is_generated:
        return Exclusion()
    indices = images.find_indices(dataset)
    require_condition(
        len(indices) < len(dataset.records),
        f"The model was trained on all {len(indices)} images of the {builder.split} split of "
        f"{builder.root}, so none is held out. Give other images as --data, or --split=train to "
        "score training images.",
    )
    if indices:
        log.info("Excluding %d images that the model was trained on", len(indices))
    if not images.complete:
        log.warning("Warning: %s", UNVERIFIED)
    return Exclusion(indices, held_out=True if images.complete else None)


def exclude_whole_videos(
    exclusion: Exclusion, builder: Builder, videos: Sequence[Sequence[int]]
) -> Exclusion:
    """Extends `exclusion` to all frames of each video, given as indices, that it has a frame of."""
    seen_videos = [video for video in videos if not exclusion.indices.isdisjoint(video)]
    require_condition(
        len(seen_videos) < len(videos),
        f"The model was trained on frames of all {len(videos)} videos of the {builder.split} split "
        f"of {builder.root}, so none is held out. Give other videos as --data.",
    )
    return replace(exclusion, indices=exclusion.indices.union(*seen_videos))


def _is_either_path_nested(first: str, second: str) -> bool:
    if not (first and second):
        return False
    first_path, second_path = (Path(text).expanduser().resolve() for text in (first, second))
    return first_path.is_relative_to(second_path) or second_path.is_relative_to(first_path)
