"""The papers' protocol for scoring one image's masks. docs/evaluation.md spells it out."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from ocd.data.dataset import Example
from ocd.data.images import read_mask
from ocd.data.transforms import crop_mask_center
from ocd.evaluation.segmentation.scores import (
    Table,
    compute_ami,
    compute_ari,
    compute_codit_miou,
    compute_contingency_table,
    compute_iou,
    compute_mbo,
    compute_miou,
)

Scores = dict[str, float]
BASELINES = ("k_means", "ward", "average_linkage")
# The metric key prefix of each kind of mask.
MASK_PREFIXES = {"attention": "", **{kind: f"{kind}_" for kind in ("generated", *BASELINES)}}
TITLES = {
    "fg_ari": "FG-ARI",
    "ari": "ARI",
    "fg_ami": "FG-AMI",
    "ami": "AMI",
    "mbo_instance": "mBO, instance",
    "mbo_class": "mBO, class",
    "miou_instance": "mIoU, instance",
    "miou_class": "mIoU, class",
    "fg_miou_instance": "FG-mIoU, instance",
    "fg_miou_class": "FG-mIoU, class",
    "codit_miou": "mIoU, CODiT's",
}


@dataclass(frozen=True)
class GroundTruth:
    """At the scoring size. Instances keep the dataset's numbers."""

    instances: Int[np.ndarray, "s s"]
    overlap: Bool[np.ndarray, "s s"]
    classes: Int[np.ndarray, " n"] | Int[np.ndarray, "s s"] | None  # by instance, or a mask
    is_annotated: bool = True  # a labelling tool also exports the images that nobody labelled


def load_ground_truth(example: Example, size: int) -> GroundTruth:
    instances = crop_mask_center(read_mask(example["instances"]), size)
    if "overlap" in example:
        overlap = crop_mask_center(read_mask(example["overlap"]), size) > 0
    else:
        overlap = np.zeros_like(instances, bool)
    if "classes" in example:
        return GroundTruth(
            instances, overlap, crop_mask_center(read_mask(example["classes"]), size)
        )
    return GroundTruth(
        instances, overlap, example.get("categories"), bool(example.get("is_annotated", True))
    )


def score_image(truth: GroundTruth, predicted: Int[np.ndarray, "s s"]) -> Scores:
    """Returns scores in percent: NaN with no object to average over, and all NaN if unannotated."""
    overlap_label = int(predicted.max()) + 1
    predicted = predicted.astype(np.min_scalar_type(overlap_label))
    predicted[truth.overlap] = overlap_label
    table = compute_contingency_table(truth.instances, predicted)
    present = np.flatnonzero(table[1:].any(axis=1))
    table = table[np.r_[0, present + 1]]
    # Only now do overlaps become background, so an instance can be left with no pixels.
    table[0, overlap_label:] = table[:, overlap_label:].sum(axis=0)
    table[1:, overlap_label:] = 0
    table = table[:, table.any(axis=0)]

    tables = {"instance": table}
    if truth.classes is not None and truth.classes.ndim == 1:
        categories = truth.classes[present]
        members = np.unique(categories)[:, None] == categories
        tables["class"] = np.concatenate([table[:1], members @ table[1:]])
    elif truth.classes is not None:
        counts = compute_contingency_table(truth.classes, predicted)
        tables["class"] = counts[np.r_[True, counts[1:].any(axis=1)]]

    scores = {"fg_ari": compute_ari(table[1:]), "ari": compute_ari(table)}
    scores |= {
        "fg_ami": compute_ami(table[1:]),
        "ami": compute_ami(table),
        "codit_miou": compute_codit_miou(table),
    }
    for level, counts in tables.items():
        overlaps = compute_iou(_trim_trailing_segments(counts))
        scores[f"mbo_{level}"] = compute_mbo(overlaps[1:])
        scores[f"miou_{level}"] = compute_miou(overlaps)
        scores[f"fg_miou_{level}"] = compute_miou(overlaps[1:])
    return {name: 100 * value if truth.is_annotated else np.nan for name, value in scores.items()}


def _trim_trailing_segments(table: Table) -> Table:
    """Drops trailing empty segments. Earlier ones still count, as in the published metrics."""
    return table[: np.flatnonzero(table.any(axis=1))[-1] + 1]


def average_over_images(image_scores: Iterable[Scores]) -> Scores:
    """Returns each metric's mean, ignoring NaN. A metric that no image has is omitted."""
    columns: dict[str, list[float]] = {}
    for scores in image_scores:
        for name, value in scores.items():
            columns.setdefault(name, []).extend([] if np.isnan(value) else [value])
    return {name: float(np.mean(values)) for name, values in columns.items() if values}
