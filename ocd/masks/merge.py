"""Merges redundant slots by their soft masks."""

import numpy as np
from jaxtyping import Float

DUPLICATE_THRESHOLD = 0.25  # two soft masks with a higher cosine similarity cover one object
EDGE_THRESHOLD = 0.5  # distance between adjacent patches, in feature standard deviations
# Fraction of the image. Two regions with a smaller total area may be distinct objects even without
# an edge between them.
MIN_SMOOTH_MERGE_AREA = 0.2
MIN_REGION_AREA = 0.004  # fraction of the image; a smaller region is always merged


def merge_slots(
    masks: Float[np.ndarray, "k h w"], features: Float[np.ndarray, "h w c"]
) -> Float[np.ndarray, "k h w"]:
    """Returns the merged masks, at unchanged indices. The smaller of a merged pair is zeroed."""
    masks = masks.copy()
    slot_count = len(masks)
    # Same order as `_get_adjacent_pairs`, without its four copies of the features.
    distances = np.concatenate(
        [np.linalg.norm(np.diff(features, axis=axis), axis=-1).ravel() for axis in (0, 1)]
    )
    is_smooth = (
        distances
        < EDGE_THRESHOLD * np.sqrt(features.var(axis=(0, 1)).sum()) + np.median(distances) / 2
    )

    while (is_active := masks.any(axis=(1, 2))).sum() > 1:
        labels = masks.argmax(axis=0)
        area = np.bincount(labels.ravel(), minlength=slot_count) / labels.size
        pair_indices = np.ravel_multi_index(_get_adjacent_pairs(labels), (slot_count, slot_count))
        border_length, smooth_length = (
            np.bincount(pair_indices, weights, slot_count**2).reshape(slot_count, slot_count)
            for weights in (None, is_smooth)
        )
        border_length, smooth_length = (
            border_length + border_length.T,
            smooth_length + smooth_length.T,
        )
        flat = masks.reshape(slot_count, -1)
        products = flat @ flat.T
        norms = np.sqrt(products.diagonal()).clip(1e-12)
        cosine = products / np.outer(norms, norms)
        smoothness = (
            smooth_length / border_length.clip(3) * (area[:, None] + area > MIN_SMOOTH_MERGE_AREA)
        )
        rules = (
            (cosine, DUPLICATE_THRESHOLD),
            (smoothness, 0.5),
            (np.where(area[:, None] < MIN_REGION_AREA, border_length + cosine, -1), -1),
        )
        candidates = np.outer(is_active, is_active) & ~np.eye(slot_count, dtype=bool)
        score = next(
            (score for score, threshold in rules if score[candidates].max() > threshold), None
        )
        if score is None:
            break
        pair = np.unravel_index(np.where(candidates, score, -np.inf).argmax(), candidates.shape)
        smaller, larger = sorted(pair, key=area.__getitem__)
        masks[larger] += masks[smaller]
        masks[smaller] = 0
    return masks


def _get_adjacent_pairs(grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first and the second value of each pair of adjacent positions in `grid`."""
    first, second = (
        np.concatenate([part.reshape(-1, *grid.shape[2:]) for part in parts])
        for parts in [(grid[1:], grid[:, 1:]), (grid[:-1], grid[:, :-1])]
    )
    return first, second
