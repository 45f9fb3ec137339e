"""Detects a label mask whose edges were blended, so that each grey would count as an object."""

import numpy as np
from jaxtyping import Int

from ocd.data.decoding import DecodeError

MIN_BLEND_VALUES = 3
MIN_CONTRAST = 16  # between two regions' values. Closer ones have few values between them
MIN_BLENDED_FRACTION = 0.25  # of the edges; 2 x 2 supersampling blends about half
MIN_RAMP_COUNT = 32  # fewer can all rise by chance
MAX_FALLING_RATIO = 0.2


def remove_antialiasing(mask: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    """Returns `mask` itself if its edges are sharp, and thresholds it if it is white on black.

    A solid value fills a 3 x 3 block somewhere. An edge leads from one solid value to another along
    a row or a column, and is blended if it passes through a value between the two that is not
    solid. Thin objects in a true label mask lie on few of its edges, however many they are.

    Raises:
        DecodeError: The mask is antialiased, and has other regions than black and white ones.
    """
    if mask.dtype.kind not in "iu" or mask.max() < MIN_CONTRAST:
        return mask
    solid_values = _find_solid_values(mask)
    blend_count = len(np.unique(_find_run_values(mask))) - len(solid_values)
    if blend_count < MIN_BLEND_VALUES:
        return mask
    if len(solid_values) < 2:
        is_antialiased = _has_ramps(mask)
    else:
        blended, total = np.sum([_count_edges(x, solid_values) for x in (mask, mask.T)], axis=0)
        is_antialiased = bool(blended >= MIN_BLENDED_FRACTION * total)
    if not is_antialiased:
        return mask
    white = np.iinfo(mask.dtype).max
    if solid_values.tolist() == [0, white]:
        return (mask > white // 2) * mask.dtype.type(white)
    raise DecodeError(
        f"it is antialiased, and each of the {blend_count} grey values along its edges would count "
        "as an object",
        "Export it without antialiasing and resize it only by nearest neighbour",
    )


def _has_ramps(mask: Int[np.ndarray, "h w"]) -> bool:
    """Returns whether objects too thin to be solid consistently fade toward the background.

    Where two labels touch at the background, either is the smaller one equally often.
    """
    directions = (mask, mask[:, ::-1], mask.T, mask.T[:, ::-1])
    runs = np.concatenate([_find_run_values(x) for x in directions])
    edge_indices = np.flatnonzero(runs[:-2] == 0)
    outer, inner = runs[edge_indices + 1], runs[edge_indices + 2]
    rising, falling = np.sum(outer < inner), np.sum((outer > inner) & (inner > 0))
    min_rising = max(MIN_RAMP_COUNT, MIN_BLENDED_FRACTION * len(edge_indices))
    return bool(rising >= min_rising and falling <= MAX_FALLING_RATIO * rising)


def _find_solid_values(mask: Int[np.ndarray, "h w"]) -> Int[np.ndarray, " n"]:
    middle = mask[:, 1:-1]
    is_flat = (middle == mask[:, :-2]) & (middle == mask[:, 2:])
    centre = middle[1:-1]
    is_solid = is_flat[:-2] & is_flat[1:-1] & is_flat[2:]
    is_solid &= (centre == middle[:-2]) & (centre == middle[2:])
    return np.unique(_find_run_values(centre[is_solid]))


def _find_run_values(values: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, " runs"]:
    """Returns the value of each run of equal values, in row-major order."""
    flat = values.ravel()
    return np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])


def _count_edges(
    mask: Int[np.ndarray, "h w"], solid_values: Int[np.ndarray, " n"]
) -> tuple[int, int]:
    """Returns the number of blended edges along the rows, and the number of all edges."""
    runs = _find_run_values(mask).astype(np.int64)
    solid_indices = np.flatnonzero(np.isin(runs, solid_values))
    low, high = np.sort([runs[solid_indices[:-1]], runs[solid_indices[1:]]], axis=0)
    inner_runs = runs[solid_indices[0] : solid_indices[-1]]
    edge_indices = np.arange(len(low)).repeat(np.diff(solid_indices))
    is_between = (low[edge_indices] < inner_runs) & (inner_runs < high[edge_indices])
    is_blended = np.bincount(edge_indices, is_between) > 0
    return int((is_blended & (high - low >= MIN_CONTRAST)).sum()), int((high > low).sum())
