"""Renders track ids as masks and overlays. A track's colour depends only on its id."""

from functools import lru_cache

import numpy as np
from jaxtyping import UInt16
from PIL import Image, ImageDraw, ImageFont

from ocd.visualization.overlays import (
    PALETTE,
    find_region_centers,
    render_overlay,
    render_palette_image,
)

LABEL_GRID_SIZE = 48  # ids are positioned on a mask of about this size


def render_track_mask(labels: UInt16[np.ndarray, "h w"]) -> Image.Image:
    """Returns a palette image, or a 16-bit greyscale image if an id does not fit the palette."""
    if labels.max() >= len(PALETTE):
        return Image.fromarray(labels)
    return render_palette_image(labels.astype(np.uint8))


def render_track_overlay(image: Image.Image, labels: UInt16[np.ndarray, "H W"]) -> Image.Image:
    """Tints each track's region, and writes its id inside. `labels` may be larger than `image`."""
    labels = np.asarray(Image.fromarray(labels).resize(image.size, Image.Resampling.NEAREST))
    overlay = render_overlay(image, (labels % len(PALETTE)).astype(np.uint8))
    for track_id, center in find_region_centers(labels, LABEL_GRID_SIZE).items():
        text = _render_text(str(track_id), max(min(image.size) // 16, 8))
        max_corner = np.subtract(image.size, text.size)
        x, y = np.minimum(center - np.divide(text.size, 2), max_corner).clip(min=0)
        overlay.paste(text, (int(x), int(y)), text)
    return overlay


@lru_cache(256)
def _render_text(text: str, font_size: int) -> Image.Image:
    font, stroke_width = ImageFont.load_default(font_size), max(font_size // 12, 1)
    left, top, right, bottom = map(int, font.getbbox(text, stroke_width=stroke_width))
    image = Image.new("RGBA", (right - left, bottom - top))
    ImageDraw.Draw(image).text(
        (-left, -top), text, "white", font, stroke_width=stroke_width, stroke_fill="black"
    )
    return image
