"""Scores any predicted masks of a split's videos, on centre crops."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Int

from ocd.config.validation import require_condition
from ocd.data.builder import Builder
from ocd.data.dataset import Dataset
from ocd.data.transforms import crop_mask_center
from ocd.evaluation.processes import map_across_processes
from ocd.evaluation.results import SeedMetrics
from ocd.evaluation.segmentation.protocol import average_over_images
from ocd.evaluation.video.scores import Frame, VideoScores, score_video
from ocd.evaluation.video.sequences import Video, read_true_masks

PredictMasks = Callable[[Video], Iterable[Int[np.ndarray, "s s"]]]  # one mask for each frame


def score_videos(
    builder: Builder, dataset: Dataset, videos: Sequence[Video], predict: PredictMasks, size: int
) -> SeedMetrics:
    """Returns means over videos, and a row for each frame by index, with its video's scores too."""

    def score_predictions(video: Video) -> VideoScores:
        pairs = zip(read_true_masks(builder, dataset, video), predict(video), strict=True)
        return score_video(
            Frame(crop_mask_center(true, size), predicted, crop_mask_center(void, size))
            for (true, void), predicted in pairs
        )

    results = map_across_processes(score_predictions, videos, "videos", chunk_size=1)
    require_condition(
        not all(math.isnan(result.overall["video_mbo"]) for result in results),
        f"None of the {len(videos)} scored videos has an object in its centre crop. Raise "
        "--images, or give other --data.",
    )
    scores_by_index = {
        index: result.overall | frame_scores
        for video, result in zip(videos, results, strict=True)
        for index, frame_scores in zip(video, result.per_frame, strict=True)
    }
    means = average_over_images(result.overall for result in results)
    return SeedMetrics([scores_by_index[index] for index in sorted(scores_by_index)], means)
