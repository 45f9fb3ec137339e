"""The `folder` dataset when `data.dir` has video files, or is one."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import joblib
from tqdm import tqdm

from ocd.data.builder import IMAGE_FEATURES, Builder
from ocd.data.dataset import Example
from ocd.data.file_stats import is_file
from ocd.data.image_hash import IMAGE_HASH
from ocd.data.images import VIDEO_SUFFIXES, find_images, walk_images
from ocd.data.sources import directory_layout, folder, splits, video_samples, video_splits
from ocd.data.sources.directory_names import find_candidate_pairs, reject_adjacent_masks
from ocd.data.sources.video_samples import Sample
from ocd.errors import UserError
from ocd.storage import get_local_cache_directory

# An image file; a frame's name, PNG file and hash; or the error of a damaged video.
Item = Path | tuple[str, Path, int] | UserError
SamplingResult = tuple[Path, Sequence[Sample]] | UserError
MAX_DECODER_COUNT = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class VideoBuilder(Builder):
    make_image_builder: Callable[[], Builder]  # reads the same directory without its videos


def is_video_file(path: Path) -> bool:
    return bool(VIDEO_SUFFIXES.fullmatch(path.suffix)) and is_file(path)


def list_subsets(root: Path) -> list[str]:
    """Returns the splits that have a directory of images or videos under `root`."""
    if is_video_file(root):
        return []
    if not (videos := _find_videos(root)):
        return directory_layout.list_subsets(root)
    paths = _find_images(root) + videos
    return sorted(set(directory_layout.find_split_directories(root, paths).values()))


def has_only_videos(root: Path) -> bool:
    return is_video_file(root) or bool(_find_videos(root) and not _find_images(root))


def match_fingerprint(builders: dict[str, Builder], fingerprint: str | None) -> dict[str, Builder]:
    """Returns `builders`, without their videos if a run with `fingerprint` read only the images."""
    with suppress(UserError):  # there may be too few images
        image_builders = {
            split: builder.make_image_builder() if isinstance(builder, VideoBuilder) else builder
            for split, builder in builders.items()
        }
        if image_builders["train"].compute_fingerprints()[0] == fingerprint:
            return image_builders
    return builders


def make_builder(request: splits.SplitRequest, masks: Path | None, detects_layout: bool) -> Builder:
    """Returns the builder of a tree of images and videos. `detects_layout` is for `auto`."""
    root, split = request.root, request.split
    make_image_builder = (
        partial(directory_layout.make_builder, request, masks)
        if detects_layout
        else partial(folder.make_builder, split, root, request.held_out, request.min_size, masks)
    )
    if is_video_file(root):
        if masks:
            raise UserError(f"data.masks={masks} is for images, not for the video {root}. Omit it.")
        root, images, videos = root.parent, [], [root]
    elif videos := _find_videos(root):
        images = _find_images(root)
    else:
        return make_image_builder()
    if masks or find_candidate_pairs(root, images):
        # The labelled images may be frames of these videos, which would put them in training.
        _warn_of_skipped_videos(videos, "the dataset has masks, and videos have none")
        return make_image_builder()

    is_shared, has_split_directories = split != "all", False
    if detects_layout:
        reject_adjacent_masks(images)
        if is_shared and (subsets := _group_by_split(root, images, videos)):
            subset, is_shared = splits.choose_subset(subsets, request)
            paths, has_split_directories = set(subsets[subset]), True
            images, videos = ([p for p in group if p in paths] for group in (images, videos))
    else:
        images = [path for path in images if path.suffix.lower() not in folder.SKIPPED_SUFFIXES]

    tail_fraction = None
    if is_shared and videos and len(images) < 2 and video_splits.count_distinct_videos(videos) < 2:
        images, tail_fraction = images if split == "train" else [], request.held_out
    elif is_shared:
        images, videos = _select_files(request, images, videos, has_split_directories)
    sampling = video_samples.SAMPLE_INTERVAL_SECONDS, video_samples.MAX_SAMPLE_COUNT, tail_fraction
    return VideoBuilder(
        "folder",
        split,
        IMAGE_FEATURES,
        list_items=partial(_list_items, request, root, images, videos, tail_fraction),
        make_example=partial(_make_example, root, request.min_size),
        # Without a video in this split, the fingerprint is that of its images.
        settings={"side": request.min_size} | ({"sampling": sampling} if videos else {}),
        root=root,
        files=images + videos,
        shard_size=32,
        version=2,
        make_image_builder=make_image_builder,
    )


def _find_videos(root: Path) -> list[Path]:
    return [p for p in walk_images(root, (), VIDEO_SUFFIXES) if VIDEO_SUFFIXES.fullmatch(p.suffix)]


def _find_images(root: Path) -> list[Path]:
    with suppress(UserError):  # there are none
        return find_images(root)
    return []


def _warn_of_skipped_videos(videos: list[Path], reason: str) -> None:
    log.warning("Warning: skipping %d video(s), such as %s: %s.", len(videos), videos[0], reason)


def _group_by_split(root: Path, images: list[Path], videos: list[Path]) -> dict[str, list[Path]]:
    """Returns the files of each split that has a directory, or nothing if there are none."""
    if not (directories := directory_layout.find_split_directories(root, images + videos)):
        return {}
    outside = [video for video in videos if directories.keys().isdisjoint(video.parents)]
    if outside:
        _warn_of_skipped_videos(outside, "they are in none of the split directories")
    paths = images + sorted(set(videos) - set(outside))
    return directory_layout.group_by_split(root, paths, directories)


def _select_files(
    request: splits.SplitRequest, images: list[Path], videos: list[Path], is_subset: bool
) -> tuple[list[Path], list[Path]]:
    """Returns the images and the videos in `request.split`, which is train or val."""
    image_names, video_names = (
        [path.relative_to(request.root) for path in paths] for paths in (images, videos)
    )
    is_image_held_out: dict[Path, bool] = {}
    if is_subset and (len(images) > 1 or not videos):
        val_images = set(splits.select_images(images, replace(request, split="val")))
        is_image_held_out = {name: request.root / name in val_images for name in image_names}
    elif len(images) > 1:
        held_out = folder.choose_held_out(image_names, request.held_out)
        is_image_held_out = dict(zip(image_names, held_out, strict=True))
    held_out = video_splits.choose_held_out_videos(video_names, is_image_held_out, request.held_out)
    is_held_out = dict(zip(video_names, held_out, strict=True)) | is_image_held_out
    if len(images) == 1:
        is_held_out[image_names[0]] = video_splits.has_held_out_video(image_names[0], is_held_out)

    def select_paths(names: list[Path]) -> list[Path]:
        return [request.root / n for n in names if is_held_out[n] == (request.split == "val")]

    return select_paths(image_names), select_paths(video_names)


def _list_items(
    request: splits.SplitRequest,
    root: Path,
    images: list[Path],
    videos: list[Path],
    tail_fraction: float | None,
) -> list[Item]:
    """Decodes the videos. With `tail_fraction`, train and val divide each one by time."""
    if tail_fraction is not None and request.split == "val":
        log.warning(
            "Warning: %s is the only video, so validation uses its end. That shows the same scene "
            "as the training frames, so its scores are optimistic.",
            videos[0],
        )
    items: list[Item] = [*images]
    for video, result in zip(videos, _sample_videos(videos, request.min_size), strict=True):
        if isinstance(result, UserError):
            items.append(result)
            continue
        directory, samples = result
        if tail_fraction is not None:
            samples = video_splits.select_time_range(samples, request.split, tail_fraction, video)
        name = video.relative_to(root).as_posix()
        items += [(f"{name}/{s.file_name}", directory / s.file_name, s.image_hash) for s in samples]
    return items


def _sample_videos(videos: list[Path], min_size: int) -> Iterable[SamplingResult]:
    if not videos:
        return []
    sample_video = joblib.delayed(partial(_sample_video, min_size, get_local_cache_directory()))
    # Each decoder has threads of its own.
    worker_count = min(len(videos), max(joblib.cpu_count() // 2, 1), MAX_DECODER_COUNT)
    pool = joblib.Parallel(worker_count, return_as="generator", idle_worker_timeout=10)
    return tqdm(pool(map(sample_video, videos)), "videos", len(videos), unit="video", disable=None)


def _sample_video(min_size: int, cache_directory: Path, video: Path) -> SamplingResult:
    try:
        return video_samples.sample_video(video, min_size, cache_directory)
    except UserError as error:
        return error


def _make_example(root: Path, min_size: int, item: Item) -> Example:
    if isinstance(item, UserError):
        raise item
    if not isinstance(item, tuple):
        return folder.make_downscaled_example(root, min_size, item)
    name, path, image_hash = item
    return {"name": os.fsencode(name), IMAGE_HASH: image_hash, "image": path.read_bytes()}
