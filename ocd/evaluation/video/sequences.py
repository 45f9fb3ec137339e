"""Groups a split's images into whole videos, and reads their ground truth."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np
from jaxtyping import Bool, Int

from ocd.config.validation import require_condition
from ocd.data.builder import Builder
from ocd.data.dataset import Dataset
from ocd.data.datasets import require_masks
from ocd.data.images import read_mask, walk_images
from ocd.data.sources import movi, splits
from ocd.data.videos import get_natural_key
from ocd.evaluation.video.mask_files import read_video_masks

Video = list[int]  # the record index of each frame, in temporal order

FRAME_FILE_DATASETS = ("davis", "folder")  # `builder.files` has each record's image
VIDEO_DATASETS = (*FRAME_FILE_DATASETS, "movi", *movi.NAMES)
LAYOUTS = (
    "The video metrics need DAVIS, MOVi, or a directory with a subdirectory of frames for each "
    "video, and masks in the same layout."
)


def require_videos(builder: Builder) -> None:
    """Raises `UserError` unless the split has masks, and has whole videos only."""
    require_condition(
        builder.name in VIDEO_DATASETS, f"The {builder.name} dataset has no videos. {LAYOUTS}"
    )
    require_masks(builder)
    if builder.name not in FRAME_FILE_DATASETS:
        return
    for directory, frame_count in Counter(path.parent for path in builder.files).items():
        total_count = sum(path.parent == directory for path in walk_images(directory, ancestors=()))
        require_condition(
            frame_count >= total_count,
            f"The {builder.split} split has only {frame_count} of the {total_count} frames in "
            f"{directory}, and the video metrics need whole videos. Set --split=all, or move the "
            "videos into train/ and val/ directories.",
        )


def list_videos(builder: Builder, dataset: Dataset) -> list[Video]:
    """A video is the images of one subdirectory, in the natural order of their names."""
    names = list(map(PurePosixPath, dataset.list_image_names()))
    videos: dict[PurePosixPath, Video] = defaultdict(list)
    for index, name in enumerate(names):
        videos[name.parent].append(index)
    for directory, video in videos.items():
        video.sort(key=lambda index: get_natural_key(names[index].stem))
        # In images/val/a.jpg, val is a split and not a video.
        is_split = len(videos) == 1 and splits.get_split(directory.name) == builder.split != "train"
        require_condition(
            bool(directory.name) and not is_split,
            f"{names[video[0]]} of {builder.root} is in no video's subdirectory. {LAYOUTS}",
        )
    require_condition(
        len(videos) < len(names), f"No subdirectory of {builder.root} has two frames. {LAYOUTS}"
    )
    return list(videos.values())


def sample_videos(
    videos: Sequence[Video], excluded: Collection[int], max_frame_count: int | None
) -> list[Video]:
    """Returns a fixed random sample of at most `max_frame_count` frames, or else one video."""
    order = np.random.default_rng(0).permutation(len(videos)).tolist()
    order = [index for index in order if videos[index][0] not in excluded]
    if max_frame_count is not None:
        frame_counts = np.cumsum([len(videos[index]) for index in order])
        order = order[: max(int(np.sum(frame_counts <= max_frame_count)), 1)]
    return [videos[index] for index in sorted(order)]


def read_true_masks(
    builder: Builder, dataset: Dataset, video: Video
) -> Iterator[tuple[Int[np.ndarray, "h w"], Bool[np.ndarray, "h w"]]]:
    """Yields each frame's instance ids, which persist through the video, and its void pixels."""
    if builder.name == "folder":  # its records number the objects of each image from 1
        masks = read_video_masks(builder.optional_files[index] for index in video)
    else:
        masks = (read_mask(dataset.records[index]["instances"]) for index in video)
    first_shape = None
    for index, mask in zip(video, masks, strict=True):
        first_shape = first_shape or mask.shape
        require_condition(
            mask.shape == first_shape,
            f"{dataset.get_image_name(index)} is {mask.shape[1]} x {mask.shape[0]}, but the first "
            f"frame of its video is {first_shape[1]} x {first_shape[0]}. {LAYOUTS}",
        )
        has_void = "overlap" in builder.features
        void = read_mask(dataset.records[index]["overlap"]) if has_void else np.zeros_like(mask)
        yield mask, void > 0
