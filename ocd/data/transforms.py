"""The protocol's resize and centre crop, and the other views that training takes of an image."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int, Shaped, UInt8
from PIL import Image, ImageOps

# An image is stretched to the nearest of these, upright or wide, so at most 7 shapes compile.
ASPECT_RATIOS = (1, 4 / 3, 16 / 9, 3)


@dataclass(frozen=True)
class View:
    """A square of an image. The default is the protocol's centre crop."""

    crop: tuple[float, float, float] | None = None  # scale, y and x, each in [0, 1]
    flip: bool = False


CENTRE = View()


def sample_crop(rng: np.random.Generator, min_crop: float) -> tuple[float, float, float]:
    return rng.uniform(min_crop, 1), rng.uniform(), rng.uniform()


def _compute_center_crop(height: int, width: int, size: int) -> list[tuple[int, int]]:
    """Returns each axis's length and crop offset, after resizing the short side to `size`."""
    factor = size / min(height, width)
    lengths = round(height * factor), round(width * factor)
    return [(length, (length - size) // 2) for length in lengths]


def apply_view(image: Image.Image, size: int, view: View = CENTRE) -> UInt8[np.ndarray, "s s 3"]:
    width, height = image.size
    if view.crop is None:
        (resized_height, top), (resized_width, left) = _compute_center_crop(height, width, size)
        box = (
            left * width / resized_width,
            top * height / resized_height,
            (left + size) * width / resized_width,
            (top + size) * height / resized_height,
        )
    else:
        scale, y_fraction, x_fraction = view.crop
        crop_size = scale * min(width, height)
        x, y = x_fraction * (width - crop_size), y_fraction * (height - crop_size)
        box = (x, y, min(x + crop_size, width), min(y + crop_size, height))
    image = image.resize((size, size), Image.Resampling.BILINEAR, box)
    return np.asarray(ImageOps.mirror(image) if view.flip else image)


def compute_input_size(image: Image.Image, short_size: int) -> tuple[int, int]:
    """Returns the width and height of the model input for the uncropped `image`."""
    ratio = max(image.size) / min(image.size)
    long_size = round(short_size * min(ASPECT_RATIOS, key=lambda r: abs(math.log(r / ratio))))
    return (long_size, short_size) if image.width > image.height else (short_size, long_size)


def crop_mask_center(mask: Shaped[np.ndarray, "h w"], size: int) -> Shaped[np.ndarray, "s s"]:
    """Resizes by OpenCV's nearest neighbour, as the published scores did; Pillow's differs."""
    for axis, (new_length, start) in enumerate(
        _compute_center_crop(mask.shape[0], mask.shape[1], size)
    ):
        old_length = mask.shape[axis]
        source = np.floor(np.arange(start, start + size) * (1 / (new_length / old_length))).astype(
            np.intp
        )
        mask = mask.take(np.minimum(source, old_length - 1), axis)
    return mask


def renumber_labels(mask: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    """Renumbers labels to 1, 2, ... in ascending order. 0 stays reserved for the background."""
    flat = mask.ravel()  # masks are mostly flat, so only each run's first pixel is looked up
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    labels = np.searchsorted(np.union1d(flat[starts], [0]), flat[starts])
    labels = labels.astype(np.min_scalar_type(labels.max()))
    return labels.repeat(np.diff(starts, append=flat.size)).reshape(mask.shape)
