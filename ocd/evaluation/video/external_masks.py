"""`ocd score --metrics=video`: scores any method's video masks as `ocd evaluate` does."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int

from ocd.config.validation import RANGES, check_range
from ocd.data.images import read_stored_mask_shape
from ocd.data.sources.mask_directory import find_masks
from ocd.evaluation.results import Results
from ocd.evaluation.segmentation.mask_directory import crop_predicted_mask, describe_masks
from ocd.evaluation.splits import describe_split, open_split
from ocd.evaluation.video.mask_files import read_video_masks
from ocd.evaluation.video.protocol import score_videos
from ocd.evaluation.video.sequences import Video, list_videos, require_videos


def score_video_masks(
    mask_directory: Path,
    name: str | None,
    root: str | None,
    masks: str | None,
    split: str | None,
    size: int,
) -> Results:
    check_range("size", size, *RANGES["data.score_size"])
    builder, dataset = open_split(name, root, masks, split, require_videos)
    videos, names = list_videos(builder, dataset), dataset.list_image_names()
    paths = find_masks(mask_directory, names, allow_unmatched=True)

    def read_predicted_masks(video: Video) -> Iterator[Int[np.ndarray, "s s"]]:
        shape = read_stored_mask_shape(dataset.records[video[0]]["instances"])
        video_paths = [paths[index] for index in video]
        for path, mask in zip(video_paths, read_video_masks(video_paths), strict=True):
            yield crop_predicted_mask(mask, path, shape, size)

    metrics = score_videos(builder, dataset, videos, read_predicted_masks, size)
    protocol = describe_masks(mask_directory, names, size) | describe_split(builder, dataset)
    return Results(protocol | {"metrics": ["video"], "videos": len(videos)}, names, {0: metrics})
