"""Renders label masks as palette images and as overlays."""

import colorsys
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image, ImageDraw

LABEL_GRID_SIZE = 128  # numbers are placed on a mask of about this size
FIRST_COLOURS = (
    "4e79f0 f28e2b 3cc85a e13750 a05ae6 f0dc3c 32d2dc f078c8 96643c b4f064 ffffff 146e64"
)
PALETTE = np.array(
    [list(bytes.fromhex(colour)) for colour in FIRST_COLOURS.split()]
    + [colorsys.hsv_to_rgb(i * 0.618 % 1, 0.9 - i % 3 / 4, 250 - i % 2 * 90) for i in range(244)]
).astype(np.uint8)


def render_palette_image(labels: UInt8[np.ndarray, "h w"]) -> Image.Image:
    image = Image.fromarray(labels)
    image.putpalette(PALETTE.tobytes())
    return image


def render_overlay(image: Image.Image, labels: UInt8[np.ndarray, "h w"]) -> Image.Image:
    """Tints each slot's region, and renders its border in the full colour."""
    border = np.zeros(labels.shape, bool)
    border[1:] = labels[1:] != labels[:-1]
    border[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    opacity = Image.fromarray(np.where(border, np.uint8(255), np.uint8(115)))
    tinted = Image.composite(render_palette_image(labels).convert("RGB"), image, opacity)
    tinted.info = {}  # `composite` copies the metadata of `image`, which `save` would write
    return tinted


def render_numbered_overlay(image: Image.Image, labels: UInt8[np.ndarray, "h w"]) -> Image.Image:
    """Renders an overlay with each slot's index at the point farthest from its region's border."""
    overlay = render_overlay(image, labels)
    canvas = ImageDraw.Draw(overlay)
    font_size = max(min(overlay.size) // 14, 8)
    style: dict[str, Any] = {
        "font_size": font_size,
        "stroke_width": max(font_size // 12, 1),
        "stroke_fill": "black",
    }
    for number, position in find_region_centers(labels, LABEL_GRID_SIZE).items():
        x, y = np.minimum(
            np.maximum(position, font_size / 2), np.array(overlay.size) - font_size / 2
        )
        canvas.text((x, y), str(number), "white", anchor="mm", **style)
    return overlay


def find_region_centers(
    labels: Int[np.ndarray, "h w"], grid_size: int
) -> dict[int, Float[np.ndarray, " 2"]]:
    """Returns the x and y of each label's point that is farthest from its region's border.

    It works on a grid of about `grid_size`. SciPy's distance transform would take longer to import
    than a photo takes to segment.
    """
    stride = max(min(labels.shape) // grid_size, 1)
    coarse = labels[stride // 2 :: stride, stride // 2 :: stride]
    remaining = np.pad(coarse.astype(np.int32), 1, constant_values=-1)
    interior = remaining[1:-1, 1:-1]
    depths = np.zeros(coarse.shape, np.int32)
    while (is_remaining := interior >= 0).any():  # erodes every region by one grid pixel
        depths += is_remaining
        is_border = (remaining[:-2, 1:-1] != interior) | (remaining[2:, 1:-1] != interior)
        is_border |= (remaining[1:-1, :-2] != interior) | (remaining[1:-1, 2:] != interior)
        interior[is_border] = -1
    centers = {}
    for label in np.unique(coarse).tolist():
        y, x = np.unravel_index(np.where(coarse == label, depths, 0).argmax(), coarse.shape)
        centers[label] = (np.array([x, y]) + 0.5) * stride
    return centers
