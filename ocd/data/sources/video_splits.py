"""Divides a directory's videos between train and val, without moving any of its images."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ocd.data.images import IMAGE_SUFFIXES
from ocd.data.sources import folder
from ocd.errors import UserError

# What exporters append to a Live Photo's stem in its clip's name.
CLIP_SUFFIX = re.compile(rf"(_hevc|{IMAGE_SUFFIXES.pattern})$", re.I)
GAP_FRACTION = 0.05  # of a single video, between its training frames and its held-out frames


def choose_held_out_videos(
    videos: list[Path], is_image_held_out: dict[Path, bool], fraction: float
) -> list[bool]:
    """Returns whether each video is in val. All paths are relative to the dataset's root.

    A video goes with the image of its stem, such as a Live Photo's still, or with its directory if
    the images are held out by directory. The others are divided as images are; a single one is
    in train.
    """
    by_stem = dict.fromkeys(map(_get_stem_key, is_image_held_out), False)
    by_stem |= {_get_stem_key(image): True for image, val in is_image_held_out.items() if val}
    by_directory = {}
    if folder.is_split_by_directory(list(is_image_held_out)):
        by_directory = {image.parent: held_out for image, held_out in is_image_held_out.items()}
    keys = [_get_stem_key(video) for video in videos]  # so that a.mp4 and a.mov stay together
    by_stem |= {
        key: by_directory[video.parent]
        for video, key in zip(videos, keys, strict=True)
        if video.parent in by_directory
    }
    if len(others := sorted(set(keys) - by_stem.keys())) > 1:
        by_stem |= zip(others, folder.choose_held_out(others, fraction), strict=True)
    return [by_stem.get(key, False) for key in keys]


def count_distinct_videos(videos: list[Path]) -> int:
    return len(set(map(_get_stem_key, videos)))


def has_held_out_video(image: Path, is_video_held_out: dict[Path, bool]) -> bool:
    """Returns whether a video with the stem of `image` is in val."""
    key = _get_stem_key(image)
    return any(val and _get_stem_key(video) == key for video, val in is_video_held_out.items())


def select_time_range[T](
    samples: Sequence[T], split: str, fraction: float, video: Path
) -> Sequence[T]:
    """Splits a single video: val is its last `fraction`, and a gap precedes that."""
    gap_count = max(round(GAP_FRACTION * len(samples)), 1)
    val_count = min(max(round(fraction * len(samples)), 1), len(samples) - gap_count - 1)
    if val_count < 1:
        raise UserError(
            f"{video} is the only video, and too short to hold out its end: it gives "
            f"{len(samples)} frame(s). Add videos or images to data.dir."
        )
    return samples[-val_count:] if split == "val" else samples[: -val_count - gap_count]


def _get_stem_key(path: Path) -> Path:
    stem = CLIP_SUFFIX.sub("", path.stem) or path.stem
    return path.parent / unicodedata.normalize("NFC", stem).casefold()
