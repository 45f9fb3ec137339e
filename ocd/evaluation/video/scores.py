"""Scores a video's masks one frame at a time, in memory that does not depend on its length."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from ocd.data.transforms import renumber_labels
from ocd.evaluation.segmentation.protocol import Scores, average_over_images
from ocd.evaluation.segmentation.scores import (
    compute_ari,
    compute_contingency_table,
    compute_iou,
    compute_mbo,
)

MIN_ARI_OBJECT_COUNT = 2  # with one object, FG-ARI is 100 for one segment and 0 for any others
VOID_ID = -1  # the extra predicted segment of the void pixels

PairCounts = Counter[tuple[int, int]]  # pixels by true id and predicted id


class Frame(NamedTuple):
    true: Int[np.ndarray, "h w"]  # 0 is the background
    predicted: Int[np.ndarray, "h w"]
    void: Bool[np.ndarray, "h w"] | None = None


class VideoScores(NamedTuple):
    """In percent. FG-ARI is NaN for a video with under two objects, and mBO for one with none."""

    overall: Scores  # `video_*` of all frames as one image, and the mean of each `frame_*`
    per_frame: list[Scores]


def score_video(frames: Iterable[Frame]) -> VideoScores:
    video_counts: PairCounts = Counter()
    per_frame = []
    for frame in frames:
        frame_counts = _count_pairs(frame)
        video_counts.update(frame_counts)
        per_frame.append(_score_counts("frame", frame_counts))
    overall = _score_counts("video", video_counts)
    if len({true_id for true_id, _ in video_counts} - {0}) < MIN_ARI_OBJECT_COUNT:
        # The frames too, so that both metrics are means over the same videos.
        overall["video_fg_ari"] = math.nan
        per_frame = [scores | {"frame_fg_ari": math.nan} for scores in per_frame]
    overall |= dict.fromkeys(per_frame[0], math.nan) | average_over_images(per_frame)
    return VideoScores(overall, per_frame)


def _count_pairs(frame: Frame) -> PairCounts:
    """As for an image, void is background in the truth and one extra predicted segment."""
    true, predicted = frame.true.ravel(), frame.predicted.ravel()
    counts: PairCounts = Counter()
    if frame.void is not None and (void := frame.void.ravel() > 0).any():
        counts[0, VOID_ID] = int(void.sum())
        true, predicted = true[~void], predicted[~void]
    if true.size:
        table = compute_contingency_table(renumber_labels(true), renumber_labels(predicted))
        true_ids, predicted_ids = (sorted({0, *np.unique(x).tolist()}) for x in (true, predicted))
        for row, column in np.argwhere(table):
            counts[true_ids[row], predicted_ids[column]] = int(table[row, column])
    return counts


def _score_counts(prefix: str, counts: PairCounts) -> Scores:
    true_ids, predicted_ids = zip(*counts, strict=True)
    rows = np.searchsorted(np.union1d(true_ids, [0]), true_ids)
    columns = np.unique(predicted_ids, return_inverse=True)[1]
    table = np.zeros((rows.max() + 1, columns.max() + 1), np.int64)
    table[rows, columns] = list(counts.values())
    return {
        f"{prefix}_fg_ari": 100 * compute_ari(table[1:]),
        f"{prefix}_mbo": 100 * compute_mbo(compute_iou(table)[1:]),
    }
