"""The `coco` dataset: COCO 2017 or 2014 as downloaded, and the records of any COCO-format file."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from pycocotools import mask as rle

from ocd.data.builder import IMAGE_FEATURES, MASK_FEATURES, Builder
from ocd.data.dataset import Example
from ocd.data.image_hash import IMAGE_HASH, hash_image
from ocd.data.images import encode_png, find_images, read_image
from ocd.data.sources.coco_file import VERSION, ImageEntry, get_summary, read_coco_file
from ocd.data.sources.coco_segmentation import decode_rle, encode_segmentation
from ocd.data.sources.image_index import resolve_names
from ocd.data.sources.splits import make_image_builder
from ocd.errors import UserError

OVERLAP = {"overlap": tfds.features.Image(shape=(None, None, 1))}  # 1 under two or more instances
IS_ANNOTATED = {"is_annotated": tfds.features.Scalar(np.bool_)}  # if not, it is never scored
YEARS = (2017, 2014)
OFFICIAL = {"train2017": 118_287, "val2017": 5_000, "train2014": 82_783, "val2014": 40_504}

log = logging.getLogger(__name__)


def find_year(root: Path) -> int | None:
    """Returns the release whose layout `root` has, or None."""
    for year in YEARS:
        directories = (root / f"train{year}", root / "images" / f"train{year}")
        if any(root.glob(f"annotations/instances_*{year}.json")) or any(
            path.is_dir() for path in directories
        ):
            return year
    return None


def make_official_layout_builder(split: str, root: Path) -> Builder:
    subset = f"{split}{find_year(root) or YEARS[0]}"
    annotations, images = root / "annotations" / f"instances_{subset}.json", root / subset
    if not images.is_dir() and (root / "images" / subset).is_dir():
        images = root / "images" / subset
    for path in (annotations, images):
        if not path.exists():
            raise UserError(
                f"{path} is missing. A COCO directory holds annotations/instances_{subset}.json, "
                f"and {subset}/ or images/{subset}/. See https://cocodataset.org/#download."
            )
    files = find_images(images)
    paths = list_images(annotations, images, files)
    return replace(
        make_builder("coco", split, root, annotations, images, paths),
        files=[annotations, *files],
        optional_files=(),
        version=VERSION,
        official_count=OFFICIAL.get(subset) if get_summary(annotations).official else None,
    )


def list_images(annotations: Path, image_directory: Path, files: Sequence[Path]) -> list[Path]:
    """Returns the file among `files` for each image that `annotations` lists, in its order."""
    summary = get_summary(annotations)
    if count := summary.unlisted_count:
        log.warning("Warning: %s annotates %d images that it does not list.", annotations, count)
    return resolve_names(summary.file_names, image_directory, files, annotations)


def make_builder(
    name: str,
    split: str,
    root: Path,
    annotations: Path,
    image_directory: Path,
    paths: Sequence[Path],
    selected: Collection[Path] | None = None,
) -> Builder:
    """Returns the builder of `paths`, as `list_images` returns them, or of the `selected` ones.

    A file without valid masks gives a builder of its images alone, which cannot be scored.
    """
    summary, included = get_summary(annotations), set(paths if selected is None else selected)
    indices = [index for index, path in enumerate(paths) if path in included]
    files = [paths[index] for index in indices]
    if summary.mask_error:
        return make_image_builder(name, split, root, image_directory, files, summary.mask_error)
    return Builder(
        name,
        split,
        IMAGE_FEATURES | MASK_FEATURES | (OVERLAP if summary.official else IS_ANNOTATED),
        list_items=partial(_list_items, annotations, files, indices),
        make_example=partial(_make_example, image_directory, summary.official),
        root=root,
        files=files,
        optional_files=[annotations],
        version=VERSION,
    )


def _list_items(
    annotations: Path, paths: list[Path], indices: list[int]
) -> list[tuple[Path, ImageEntry]]:
    entries = read_coco_file(annotations).entries
    return [(path, entries[index]) for path, index in zip(paths, indices, strict=True)]


def _make_example(image_directory: Path, official: bool, item: tuple[Path, ImageEntry]) -> Example:
    """Paints `official` annotations in file order, as the papers do, and others largest first."""
    path, entry = item
    image = read_image(path)
    width, height = image.size
    if entry.annotations and (entry.width, entry.height) != (width, height):
        raise UserError(
            f"{path} is {width} x {height}, but its annotations are for {entry.width} x "
            f"{entry.height}. Export the images and the annotations together."
        )
    codes = [encode_segmentation(a["segmentation"], height, width) for a in entry.annotations]
    order = list(range(len(codes)))
    if not official:
        order.sort(key=lambda index: -int(rle.area(codes[index])))
    instances = np.zeros((height, width), np.uint16, order="F")  # pycocotools' order
    overlap = np.zeros_like(instances, bool)
    for index in order:
        covered = decode_rle(codes[index])
        overlap |= covered & (instances > 0)
        np.copyto(instances, index + 1, where=covered)
    example = {
        "name": os.fsencode(path.relative_to(image_directory).as_posix()),
        "image": path.read_bytes(),
        IMAGE_HASH: hash_image(image),
        "instances": encode_png(instances),
        "categories": np.array([a["category_id"] for a in entry.annotations], np.int32),
    }
    if official:
        return example | {"overlap": encode_png(overlap.astype(np.uint8))}
    return example | {"is_annotated": bool(entry.annotations)}
