"""Resizes soft masks from a coarse grid to an image, as soft masks or as labels."""

import numpy as np
from jaxtyping import Float, UInt8

MAX_TILE_PIXELS = 2**18  # so that a large image needs no full-size array per slot
MAX_BLOCK_VALUES = 2**22  # over all slots, for a block of columns after horizontal resizing


def _resize_axis(
    grid: np.ndarray, axis: int, new_size: int, output_slice: slice = slice(None)
) -> np.ndarray:
    """Resizes `axis` (-2 or -1) to `new_size` with half-pixel centers; returns `output_slice`."""
    old_size = grid.shape[axis]
    source = ((np.arange(new_size)[output_slice] + 0.5) * old_size / new_size - 0.5).clip(
        0, old_size - 1
    )
    low = source.astype(np.intp)
    weight = (source - low).astype(np.float32).reshape(-1, *[1] * (-1 - axis))
    grid = grid.take(range(low[0], min(low[-1] + 2, old_size)), axis)
    low = low - low[0]
    differences = np.diff(grid, axis=axis, append=grid.take([-1], axis))
    return grid.take(low, axis) + weight * differences.take(low, axis)


def upsample_masks(
    masks: Float[np.ndarray, "*b k h w"], size: tuple[int, int]
) -> Float[np.ndarray, "*b k H W"]:
    return _resize_axis(_resize_axis(masks, -1, size[1]), -2, size[0])


def compute_labels(
    masks: Float[np.ndarray, "*b k h w"], size: tuple[int, int]
) -> UInt8[np.ndarray, "*b H W"]:
    """Returns `upsample_masks(masks, size).argmax(-3)`, using less time and memory."""
    height, width = size
    labels = np.zeros((*masks.shape[:-3], height, width), np.uint8)
    column_count = max(MAX_BLOCK_VALUES // masks[..., 0].size, 1)
    row_count = max(MAX_TILE_PIXELS // min(column_count, width), 1)
    for x_slice in (slice(left, left + column_count) for left in range(0, width, column_count)):
        block = np.moveaxis(_resize_axis(masks, -1, width, x_slice), -3, 0)
        for y_slice in (slice(top, top + row_count) for top in range(0, height, row_count)):
            max_values = _resize_axis(block[0], -2, height, y_slice)
            for slot in range(1, len(block)):
                values = _resize_axis(block[slot], -2, height, y_slice)
                np.copyto(labels[..., y_slice, x_slice], slot, where=values > max_values)
                np.maximum(max_values, values, out=max_values)
    return labels
