"""Scores detections with pycocotools, all objects being of one category."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ocd.config.validation import require_condition
from ocd.data.sources.coco_segmentation import Annotation, decode_rle
from ocd.evaluation.detection.ground_truth import ImageTruth, TrueObject
from ocd.evaluation.results import SeedMetrics
from ocd.evaluation.segmentation.protocol import Scores
from ocd.masks.rle import Rle

MAX_DETECTION_COUNT = 100  # of an image; pycocotools ignores those with lower scores
MIN_IOU = 0.5  # CorLoc's threshold, and the lowest of AP's
# The index of each metric in `COCOeval.stats`.
STAT_INDICES = {
    "ap": 0,
    "ap50": 1,
    "ap75": 2,
    "ap_small": 3,
    "ap_medium": 4,
    "ap_large": 5,
    "ar1": 6,
    "ar10": 7,
    "ar100": 8,
}


class Detection(NamedTuple):
    score: float
    box: Sequence[float]  # x, y, width and height
    mask: Rle | None


def require_objects(truths: Sequence[ImageTruth]) -> None:
    require_condition(
        any(map(_list_instances, truths)),
        f"None of the {len(truths)} scored images has an object, so AP is undefined. Raise "
        "--images, or give other --data.",
    )


def score_detections(
    truths: Sequence[ImageTruth], detections: Sequence[Sequence[Detection]], has_masks: bool = True
) -> SeedMetrics:
    """Returns the metrics in percent, given each image's ground truth and detections."""
    pairs = list(zip(truths, detections, strict=True))
    per_image = [{"corloc": _compute_corloc(*pair)} for pair in pairs]
    annotated = [pair for pair in pairs if pair[0].is_annotated]
    if all(isinstance(truth.image_id, int) for truth, _ in annotated):
        annotated.sort(key=lambda pair: pair[0].image_id or 0)  # pycocotools breaks ties by id
    overall = _run_cocoeval("box", "bbox", [_list_box_annotations(*pair) for pair in annotated])
    if has_masks:
        overall |= _run_cocoeval(
            "mask", "segm", [_list_mask_annotations(*pair) for pair in annotated]
        )
    return SeedMetrics(per_image, overall, len(pairs) - len(annotated))


def _list_instances(truth: ImageTruth) -> list[TrueObject]:
    return [true_object for true_object in truth.objects if not true_object.is_crowd]


def _compute_corloc(truth: ImageTruth, detections: Sequence[Detection]) -> float:
    """Returns 100 if the top-scored box matches any instance's, and NaN without an instance."""
    if not (boxes := [instance.box for instance in _list_instances(truth)]):
        return math.nan
    if not detections:
        return 0.0
    best = max(detections, key=lambda detection: detection.score)
    ious = coco_mask.iou(np.array([best.box], float), np.array(boxes, float), [0] * len(boxes))
    return 100.0 * bool(ious.max() >= MIN_IOU)


class ImageAnnotations(NamedTuple):
    true: list[Annotation]
    detected: list[Annotation]


def _list_box_annotations(truth: ImageTruth, detections: Sequence[Detection]) -> ImageAnnotations:
    return ImageAnnotations(
        [{"bbox": list(o.box), "area": o.area, "iscrowd": o.is_crowd} for o in truth.objects],
        [{"bbox": list(d.box), "area": d.box[2] * d.box[3], "score": d.score} for d in detections],
    )


def _list_mask_annotations(truth: ImageTruth, detections: Sequence[Detection]) -> ImageAnnotations:
    true = [{"segmentation": o.mask, "area": o.area, "iscrowd": o.is_crowd} for o in truth.objects]
    masks = [detection.mask for detection in detections]
    if truth.void:
        true.append({"segmentation": truth.void, "area": 0, "iscrowd": True})
        labelled = coco_mask.encode(np.asfortranarray(~decode_rle(truth.void), np.uint8))
        masks = [_remove_void(mask, labelled, truth.objects) for mask in masks]
    detected = [
        {"segmentation": mask, "area": int(coco_mask.area(mask)), "score": detection.score}
        for mask, detection in zip(masks, detections, strict=True)
    ]
    return ImageAnnotations(true, detected)


def _remove_void(mask: Rle | None, labelled: Rle, objects: list[TrueObject]) -> Rle | None:
    """Returns the `labelled` part of `mask` if that matches an object.

    Any other mask stays whole, so that pycocotools ignores it if it lies in the void region.
    """
    part = coco_mask.merge([mask, labelled], intersect=True)
    ious = coco_mask.iou([part], [true_object.mask for true_object in objects], [0] * len(objects))
    return part if np.max(ious, initial=0) >= MIN_IOU else mask


def _run_cocoeval(prefix: str, iou_type: Any, images: list[ImageAnnotations]) -> Scores:
    """Omits a metric whose area range has no true object."""
    with redirect_stdout(io.StringIO()):
        true = _build_index([image.true for image in images])
        evaluator = COCOeval(true, _build_index([image.detected for image in images]), iou_type)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    values = {name: float(evaluator.stats[index]) for name, index in STAT_INDICES.items()}
    return {f"{prefix}_{name}": 100 * value for name, value in values.items() if value >= 0}


def _build_index(annotations_by_image: list[list[Annotation]]) -> COCO:
    """Unlike `COCO.loadRes`, accepts an empty list and keeps each `area`."""
    images: list[Any] = []
    annotations: list[Any] = []
    for image_id, image_annotations in enumerate(annotations_by_image):
        images.append({"id": image_id, "height": 0, "width": 0})  # an RLE has its own size
        for annotation in image_annotations:
            # The id 0 would mean "unmatched".
            annotation |= {"id": len(annotations) + 1, "image_id": image_id, "category_id": 1}
            annotations.append(annotation)
    categories: list[Any] = [{"id": 1}]
    index = COCO()
    index.dataset = {"images": images, "annotations": annotations, "categories": categories}
    index.createIndex()
    return index
