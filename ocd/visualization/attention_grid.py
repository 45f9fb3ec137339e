"""CODA's Figure 6: each layer's cross-attention weights on each slot and on the registers."""

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

from ocd.visualization.overlays import PALETTE

TILE = 96
GAP = 4
LEFT = 64
TOP = 18
GREY = (220, 220, 220)


def render_attention_grid(
    overlay: Image.Image,
    slot_masks: Float[np.ndarray, "k H W"],
    attention_weights: Float[np.ndarray, "layer tokens h w"],
) -> Image.Image:
    """Renders Slot Attention's row, then each layer's. Labels are fractions of a row's weight.

    Registers can take nearly all of it, so a row's slots are scaled by their own largest value.
    """
    slot_count = len(slot_masks)
    stride = TILE + GAP
    size = (
        LEFT + (attention_weights.shape[1] + 1) * stride,
        TOP + (len(attention_weights) + 1) * stride,
    )
    grid = Image.new("RGB", size, "white")
    canvas = ImageDraw.Draw(grid)
    titles = [
        f"slot {n}" if n < slot_count else "registers" for n in range(attention_weights.shape[1])
    ]
    for column, title in enumerate([*titles, "image"]):
        canvas.text((LEFT + column * stride, 3), title, "black")
    grid.paste(overlay.resize((TILE, TILE)), (LEFT + len(titles) * stride, TOP))

    maps_by_title = {"encoder": slot_masks} | {
        f"layer {n}": maps for n, maps in enumerate(attention_weights, start=1)
    }
    for row, (title, maps) in enumerate(maps_by_title.items()):
        top = TOP + row * stride
        peak = max(maps[:slot_count].max(), 1e-9)
        canvas.text((4, top + TILE // 2 - 6), title, "black")
        for column, values in enumerate(maps):
            colour = PALETTE[column] / peak if column < slot_count else np.array(GREY)
            tile = Image.fromarray((values[..., None] * colour).round().astype(np.uint8))
            left = LEFT + column * stride
            grid.paste(tile.resize((TILE, TILE), Image.Resampling.NEAREST), (left, top))
            label = f"{values.mean():.1%}"
            canvas.text((left + 3, top + 2), label, "white", stroke_width=1, stroke_fill="black")
    return grid
