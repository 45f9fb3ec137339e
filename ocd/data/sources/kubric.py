"""MOVi's videos in Kubric's own release, which is a TFDS dataset of TFRecords."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ocd.data.builder import require_files
from ocd.data.sources.tfrecords import read_features, read_record_offsets
from ocd.errors import UserError

SHARD_PREFIXES = (
    "",
    "1.0.0/",
    "256x256/1.0.0/",
    "{name}/256x256/1.0.0/",
)  # of the records, in data.dir
Frame = tuple[Path, int, int, int]  # a file, a video's offset in it, the frame, and their number


def find_shards(root: Path, name: str, split: str) -> list[Path]:
    """Returns the split's shards, by the count in their names, or [] if there are none."""
    stem = f"{name}-{split}.tfrecord"
    for prefix in SHARD_PREFIXES:
        if found := sorted(root.glob(f"{prefix.format(name=name)}{stem}-?????-of-?????")):
            count = int(found[0].name[-5:])
            shards = [found[0].with_name(f"{stem}-{i:05}-of-{count:05}") for i in range(count)]
            return require_files([shards])
    return []


def list_frames(shards: list[Path], split: str) -> list[Frame]:
    offsets = {path: read_record_offsets(path) for path in shards}
    for path, expected in zip(shards, _read_shard_lengths(shards[0].parent, split), strict=False):
        if len(offsets[path]) != expected:
            raise UserError(
                f"{path} has {len(offsets[path])} videos, but dataset_info.json lists {expected}. "
                "Download it again."
            )
    if not (videos := [(path, offset) for path in shards for offset in offsets[path]]):
        raise UserError(f"{shards[0]} is empty. Download it again.")
    count = len(_read_video(*videos[0])["video"])
    return [(*video, frame, count) for video in videos for frame in range(count)]


def count_frames(shards: list[Path], split: str) -> int | None:
    """Returns the split's frame count by its dataset_info.json, or None without that file."""
    if not (lengths := _read_shard_lengths(shards[0].parent, split)):
        return None
    return sum(lengths) * len(_read_video(shards[0], 0, shards[0].stat().st_mtime)["video"])


def read_frame(path: Path, offset: int, frame: int, count: int) -> dict[str, Any]:
    """Returns the frame's name, image and mask PNGs, and object properties under Kubric's keys."""
    video = _read_video(path, offset, path.stat().st_mtime)
    if not len(video["video"]) == len(video["segmentations"]) == count:
        raise UserError(f"{path} has a video without {count} frames and masks, as the first has.")
    values = {key: video[key][frame] for key in ("video", "segmentations")}
    values |= {key: video[key][:, frame] for key in ("image_positions", "bboxes_3d")}
    return values | {"name": f"{video['name']}/{frame:08}.png", "category": video["category"]}


def _read_shard_lengths(directory: Path, split: str) -> list[int]:
    """Returns each shard's record count, which reveals truncation at a record boundary."""
    if not (path := directory / "dataset_info.json").is_file():
        return []
    try:
        splits = {entry["name"]: entry for entry in json.loads(path.read_bytes())["splits"]}
        return list(map(int, splits[split]["shardLengths"]))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Download it again.") from error


@lru_cache(maxsize=1)  # a video's frames are read one after another
def _read_video(path: Path, offset: int, modified: float | None = None) -> dict[str, Any]:
    features = read_features(path, offset)
    video: dict[str, Any] = {
        k: list(features[k].bytes_list.value) for k in ("video", "segmentations")
    }
    video["category"] = list(features["instances/category"].int64_list.value)
    try:
        video["name"] = features["metadata/video_name"].bytes_list.value[0].decode()
        for key, size in [("image_positions", 2), ("bboxes_3d", 24)]:
            values = np.array(features[f"instances/{key}"].float_list.value, np.float32)
            video[key] = values.reshape(len(video["category"]), len(video["video"]), size)
    except (IndexError, ValueError) as error:
        raise UserError(f"{path} does not have MOVi's features ({error!r}).") from error
    return video
