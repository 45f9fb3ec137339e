"""Reads the mask files of one video, with labels that are comparable between its frames."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int

from ocd.config.validation import require_condition
from ocd.data.decoding import open_image
from ocd.data.images import read_image, read_mask, report_decode_errors

MAX_COLOR_COUNT = 4096  # of one RGB mask
REMEDY = "Save all of a video's masks with one palette, or all in greyscale, or all in RGB."


def read_video_masks(paths: Iterable[Path]) -> Iterator[Int[np.ndarray, "h w"]]:
    """Yields palette indices, grey values, or an RGB mask's colours as 24-bit integers.

    Raises `UserError` if a label's meaning changes between frames, as after a PNG optimizer.
    """
    color_by_index: dict[int, list[int]] = {}
    first_is_rgb = None
    for path in paths:
        is_rgb, palette = _read_color_format(path)
        first_is_rgb = is_rgb if first_is_rgb is None else first_is_rgb
        require_condition(
            is_rgb == first_is_rgb,
            f"{path} is {'' if is_rgb else 'not '}RGB, unlike its video's first mask. {REMEDY}",
        )
        mask = _read_rgb_mask(path) if is_rgb else read_mask(path)
        for index in np.flatnonzero(np.bincount(mask.ravel())).tolist() if palette else ():
            color = palette[3 * index : 3 * index + 3]
            require_condition(
                color_by_index.setdefault(index, color) == color,
                f"The palette index {index} has another colour in {path} than in an earlier frame, "
                f"so its id is ambiguous. {REMEDY}",
            )
        yield mask


def _read_color_format(path: Path) -> tuple[bool, list[int]]:
    """Returns whether the file has colour channels, and its palette, which may be empty."""
    with report_decode_errors(str(path)), path.open("rb") as file, open_image(file) as image:
        return len(image.getbands()) >= 3, (image.mode == "P" and image.getpalette()) or []


def _read_rgb_mask(path: Path) -> Int[np.ndarray, "h w"]:
    image = read_image(path)
    require_condition(
        image.getcolors(MAX_COLOR_COUNT) is not None,
        f"{path} has over {MAX_COLOR_COUNT} colours, so it is not a label mask. Save one colour "
        "for each object.",
    )
    return np.asarray(image) @ np.array([1 << 16, 1 << 8, 1])
