"""Normalizes the frames that `Model.track` accepts to RGB images of one size."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from PIL import Image

from ocd.config.validation import check_integer, require_condition
from ocd.data.images import to_image
from ocd.data.videos import MAX_STRIDE, find_videos, read_frames
from ocd.inference.scene_encoder import SceneEncoder
from ocd.inference.tracked_scene import TrackedScene
from ocd.inference.tracking import track_frames
from ocd.masks.options import MaskOptions
from ocd.storage import to_path


def open_frames(frames: Any, stride: int) -> Iterator[Image.Image]:
    """Returns every `stride`-th frame. It reads the first at once, to validate `frames`."""
    check_integer("stride", stride, 1, MAX_STRIDE)
    images: Iterator[Image.Image]
    if isinstance(frames, str | os.PathLike):
        video, *others = find_videos(to_path(frames))
        require_condition(
            not others,
            f"frames={frames} holds {1 + len(others)} videos, such as {video.path}. Give one of "
            "them, or use `ocd track`.",
        )
        images = read_frames(video, stride, lambda _, image: image)
    else:
        shape = getattr(frames, "shape", None)
        require_condition(
            isinstance(frames, Iterable) and (shape is None or len(shape) == 4),
            "frames must be a path, an array [frames, height, width, channels] or an iterable of "
            f"images, not {type(frames).__name__}{'' if shape is None else list(shape)}. For one "
            "image, use `encode`.",
        )
        images = map(_copy_frame, islice(frames, 0, None, stride))
    first = list(islice(images, 1))
    require_condition(bool(first), "frames is empty. Give at least one frame.")
    return chain(first, images)


def _copy_frame(frame: Any) -> Image.Image:
    """Returns a new image, since threads read it after the iterable may have changed `frame`."""
    image = to_image(frame)
    return image.copy() if image is frame else image


def track_images(
    encoder: SceneEncoder, images: Iterable[Image.Image], masking: MaskOptions, seed: int
) -> Iterator[TrackedScene]:
    """Tracks `images` at the size of the first. Each scene has the size of its own image."""
    pending_sizes: deque[tuple[int, int]] = deque()

    def resize_images() -> Iterator[Image.Image]:
        size = None
        for image in images:
            size = size or image.size
            pending_sizes.append((image.height, image.width))
            yield image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)

    for scene in track_frames(encoder, resize_images(), masking, seed):
        size = pending_sizes.popleft()
        yield scene if scene.size == size else replace(scene, size=size)
