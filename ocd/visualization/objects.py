"""Renders detected objects: boxes on their image, cut-outs and thumbnails."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from ocd.inference.detected_object import DetectedObject
from ocd.visualization.overlays import PALETTE

MASK_OPACITY = 90  # of 255
THUMBNAIL_SIZE = 96
THUMBNAIL_CONTEXT_OPACITY = 70  # of the pixels of a box that are outside the mask


def render_box_overlay(image: Image.Image, objects: Sequence[DetectedObject]) -> Image.Image:
    """Renders each object's mask, box and score. The first objects' boxes are on top."""
    overlay = image.copy()
    colors = [tuple(color) for color in np.resize(PALETTE, (len(objects), 3)).tolist()]
    layers = list(zip(objects, colors, strict=True))[::-1]
    for detected, color in layers:
        opacity = Image.fromarray(detected.box_mask * np.uint8(MASK_OPACITY))
        overlay.paste(color, _get_corners(detected), opacity)
    canvas = ImageDraw.Draw(overlay)
    font_size = max(min(image.size) // 28, 9)
    line_width = max(font_size // 6, 1)
    for detected, color in layers:
        left, top, right, bottom = _get_corners(detected)
        canvas.rectangle((left, top, right - 1, bottom - 1), outline=color, width=line_width)
        label = f"{detected.score:.2f}"
        label_width = canvas.textlength(label, font_size=font_size) + 2 * line_width
        x = max(min(left, image.width - label_width), 0)
        y = max(min(top, image.height - font_size - line_width), 0)
        canvas.rectangle((x, y, x + label_width, y + font_size + line_width), color)
        canvas.text((x + line_width, y), label, "black", font_size=font_size)
    return overlay


def render_cutout(image: Image.Image, detected: DetectedObject) -> Image.Image:
    """Returns the object's box as RGBA. Pixels outside the mask are zero in all channels."""
    crop = image.crop(_get_corners(detected)).convert("RGBA")
    return Image.composite(crop, Image.new("RGBA", crop.size), Image.fromarray(detected.box_mask))


def render_thumbnail(image: Image.Image, detected: DetectedObject) -> Image.Image:
    """Returns the object's box, at most `THUMBNAIL_SIZE` long, faded outside the mask."""
    width, height = detected.box[2:]
    scale = min(THUMBNAIL_SIZE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    crop = image.resize(size, Image.Resampling.BICUBIC, _get_corners(detected), reducing_gap=2)
    opacity = np.where(detected.box_mask, np.uint8(255), np.uint8(THUMBNAIL_CONTEXT_OPACITY))
    mask = Image.fromarray(opacity).resize(size, Image.Resampling.BOX)
    return Image.composite(crop, Image.new("RGB", size, "white"), mask)


def _get_corners(detected: DetectedObject) -> tuple[int, int, int, int]:
    x, y, width, height = detected.box
    return x, y, x + width, y + height
