"""The true objects of whole images, from a COCO file or from a dataset's instance masks."""

import json
import math
import reprlib
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from scipy.ndimage import find_objects

from ocd.data.builder import Builder
from ocd.data.dataset import Dataset, Example
from ocd.data.images import read_mask
from ocd.data.sources.coco_file import get_summary, is_crowd_annotation
from ocd.data.sources.coco_segmentation import Annotation, check_segmentation, encode_segmentation
from ocd.data.sources.tool_exports import TOOLS
from ocd.errors import UserError
from ocd.masks.rle import Rle, encode_rle


@dataclass(frozen=True)
class TrueObject:
    box: Sequence[float]  # x, y, width and height
    mask: Rle
    area: float
    is_crowd: bool = False


@dataclass(frozen=True)
class ImageTruth:
    size: tuple[int, int]  # height and width
    objects: list[TrueObject]
    is_annotated: bool = True
    void: Rle | None = None  # the pixels that have no label
    image_id: int | str | None = None  # in the COCO file, if there is one


def find_annotation_file(builder: Builder) -> Path | None:
    """Returns the COCO file of the split, or None if its ground truth is label masks."""
    if builder.name not in ("coco", *TOOLS):
        return None
    return (builder.optional_files or builder.files)[0]  # the latter in COCO's own layout


def load_image_truths(
    builder: Builder, dataset: Dataset, indices: Sequence[int]
) -> list[ImageTruth]:
    """Returns the ground truth of the records at `indices` of `dataset`, the build of `builder`."""
    if (path := find_annotation_file(builder)) is None:
        return [_derive_truth(dataset.records[index]) for index in indices]
    # The records' painted masks lack crowds, and the parts of objects that others cover.
    content, official = json.loads(path.read_bytes()), get_summary(path).official
    annotations_by_id = defaultdict(list)
    for annotation in content.get("annotations") or []:
        annotations_by_id[str(annotation["image_id"])].append(annotation)
    images_by_name: dict[str, deque[dict[str, Any]]] = defaultdict(deque)
    for image in content["images"]:
        images_by_name[image["file_name"]].append(image)
    images = [images_by_name[entry.file_name].popleft() for _, entry in builder.list_items()]
    return [
        _parse_truth(path, image, annotations_by_id[str(image["id"])], official)
        for image in (images[index] for index in indices)
    ]


def parse_box(value: Any) -> list[float]:
    """Raises ValueError, with the cause, unless `value` is a COCO `bbox`."""
    try:
        box = list(map(float, value)) if isinstance(value, list) else []
    except (ValueError, TypeError, OverflowError):
        box = []
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
        raise ValueError(f"its bbox is {reprlib.repr(value)}, expected [x, y, width, height]")
    return box


def _parse_truth(
    path: Path, image: dict[str, Any], annotations: list[Annotation], official: bool
) -> ImageTruth:
    size = int(image["height"] or 0), int(image["width"] or 0)
    objects = []
    for annotation in annotations:
        try:
            true_object = _parse_object(annotation, size, official)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{path}: annotation {annotation.get('id')} of {image['file_name']} is invalid: "
                f"{error}. Correct or remove it."
            ) from error
        if official or coco_mask.area(true_object.mask):  # tools also export points and lines
            objects.append(true_object)
    is_annotated = official or not all(
        is_crowd_annotation(entry, official) for entry in annotations
    )
    return ImageTruth(size, objects, is_annotated, image_id=image["id"])


def _parse_object(annotation: Annotation, size: tuple[int, int], official: bool) -> TrueObject:
    """Computes a `bbox` or an `area` that is missing or zero from the mask."""
    if is_crowd := is_crowd_annotation(annotation, official):
        check_segmentation(annotation, *size, official)  # the builder has checked the others
    mask = encode_segmentation(annotation["segmentation"], *size)
    box = annotation.get("bbox") or [0]
    box = parse_box(box) if any(box) else coco_mask.toBbox(mask).tolist()
    return TrueObject(box, mask, float(annotation.get("area") or coco_mask.area(mask)), is_crowd)


def _derive_truth(example: Example) -> ImageTruth:
    instances = read_mask(example["instances"])
    height, width = size = instances.shape
    objects = []
    for label, slices in enumerate(find_objects(instances), start=1):
        if slices:
            y_slice, x_slice = slices
            box_mask = instances[slices] == label
            box = (x_slice.start, y_slice.start, box_mask.shape[1], box_mask.shape[0])
            objects.append(TrueObject(box, encode_rle(box_mask, box, size), int(box_mask.sum())))
    void = read_mask(example["overlap"]) > 0 if "overlap" in example else np.zeros(size, bool)
    return ImageTruth(
        size,
        objects,
        bool(example.get("is_annotated", True)),
        encode_rle(void, (0, 0, width, height), size) if void.any() else None,
    )
