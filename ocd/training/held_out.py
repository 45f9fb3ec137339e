"""Excludes a run's training images, and those of `init_from`, from its validation split."""

import logging
from dataclasses import replace

from ml_collections import ConfigDict

from ocd.checkpoints.loader import ModelLoader
from ocd.checkpoints.manager import Checkpoint
from ocd.data.datasets import override_data_config
from ocd.data.training_images import TrainingImages
from ocd.data.training_split import find_training_split, recover_training_images
from ocd.data.views import Views

log = logging.getLogger(__name__)


def read_resumed_images(checkpoint: Checkpoint, config: ConfigDict) -> TrainingImages:
    """Returns the record of `checkpoint`, to which the caller adds the run's training split."""
    images = TrainingImages.from_json(checkpoint.origin["data"])
    return replace(images, complete=not config.init_from) if images.hashes is None else images


def load_inherited_images(source: ModelLoader | None, data: ConfigDict) -> TrainingImages:
    """Returns the images that a new run's initial weights, those of `source`, were trained on."""
    if source is None:
        return TrainingImages(complete=True)
    images, source_data = source.training_images, source.config.data
    if images.hashes is not None:
        return images
    moved_data = override_data_config(source_data, None, data.dir, data.masks)
    if training_split := find_training_split(images.fingerprint, source_data, moved_data):
        return recover_training_images(training_split, source.config)
    return images


def exclude_training_images(views: Views | None, images: TrainingImages) -> Views | None:
    """Returns the validation views without `images`, or None if no image remains."""
    if views is None:
        return None
    if not images.complete and views.dataset.image_hashes:
        log.warning(
            "Warning: the model in init_from has no record of its training images, so the "
            "validation images are held out from this run only."
        )
    excluded = images.find_indices(views.dataset)
    if len(excluded) == views.image_count:
        log.warning(
            "Warning: validation is skipped, since all %d validation images are training images.",
            views.image_count,
        )
        return None
    if excluded:
        log.info("Validation excludes %d images that are also training images", len(excluded))
    return replace(views, excluded=excluded)
