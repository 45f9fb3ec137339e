"""Normalizes the arguments of `Model`'s methods, which accept one item or a batch."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ocd.scene import Scene

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray


def is_image_batch(images: ImageLike | Sequence[ImageLike]) -> bool:
    return isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4


def to_image_sequence(images: Any) -> Sequence[ImageLike]:
    """Returns a batch unchanged, and a single image in a list."""
    return images if is_image_batch(images) else [images]


def is_single_scene(scene: Scene | Sequence[Scene]) -> bool:
    return isinstance(scene, Scene) and scene.slots.ndim == 2
