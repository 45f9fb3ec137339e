"""Renders each compared run's masks on the same images."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from ocd.checkpoints.loader import ModelLoader
from ocd.data.images import read_image
from ocd.data.transforms import apply_view
from ocd.errors import UserError
from ocd.evaluation.comparison.grouping import Group
from ocd.masks.resize import compute_labels
from ocd.model import Model
from ocd.storage import get_cache_directory
from ocd.visualization.overlays import render_overlay

DEFAULT_IMAGE_COUNT = 6
MAX_CROP_SIZE = 1024
TILE_SIZE = 192

log = logging.getLogger(__name__)


@dataclass
class MaskGrid:
    caption: str = ""  # where the images are from
    images: list[Image.Image] = field(default_factory=list)
    overlays: dict[str, list[Image.Image]] = field(default_factory=dict)  # by run name
    failed_runs: list[str] = field(default_factory=list)


def render_mask_grid(groups: Sequence[Group], paths: Sequence[Path], trust_code: bool) -> MaskGrid:
    """Segments `paths`, or else validation images of the first run that loads and has them.

    A run that cannot be loaded at its group's step is reported, and has no overlays.
    """
    grid = MaskGrid("the given images")
    crops = [_crop_center(read_image(path)) for path in paths]
    for group in groups:
        for run in group.runs:
            try:
                loader = ModelLoader(run.directory, step=group.step, trust_code=trust_code)
                if not crops:
                    crops = _read_validation_crops(loader)
                    grid.caption = f"validation images of {run.name}"
                model = Model(loader)
                grid.overlays[run.name] = [_render_masks(model, crop) for crop in crops]
            except UserError as error:
                log.warning("Warning: the page has no masks of %s. %s", run.name, error)
                grid.failed_runs.append(run.name)
    grid.images = list(map(_resize_to_tile, crops))
    return grid


def _read_validation_crops(loader: ModelLoader) -> list[Image.Image]:
    from ocd.data.builder import build_dataset  # TFDS is slow to import
    from ocd.data.datasets import find_builder
    from ocd.data.views import Views
    from ocd.inference.dataset_predictions import sample_image_indices

    try:
        dataset = build_dataset(find_builder(loader.config.data, "val"), get_cache_directory())
    except UserError as error:
        raise UserError(
            f"Its validation images are unavailable, so give --images. {error}"
        ) from error
    views = Views(dataset, TILE_SIZE, excluded=loader.training_images.find_indices(dataset))
    indices = sample_image_indices(views, DEFAULT_IMAGE_COUNT).tolist()
    if not indices:
        raise UserError("It was trained on all of its validation images, so give --images.")
    return [_crop_center(read_image(dataset.records[index]["image"])) for index in indices]


def _crop_center(image: Image.Image) -> Image.Image:
    return Image.fromarray(apply_view(image, min(*image.size, MAX_CROP_SIZE)))


def _resize_to_tile(crop: Image.Image) -> Image.Image:
    return crop.resize((TILE_SIZE, TILE_SIZE))


def _render_masks(model: Model, crop: Image.Image) -> Image.Image:
    labels = compute_labels(model.encode(crop).attention, (TILE_SIZE, TILE_SIZE))
    return render_overlay(_resize_to_tile(crop), labels)
