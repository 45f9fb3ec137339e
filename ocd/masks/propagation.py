"""Carries soft masks from one frame to another, along feature correspondences.

A distance between features is squared, and relative to its mean over the pairs of one frame.
"""

import math

import numpy as np
from jaxtyping import Float

from ocd.masks.components import compute_ious

DISTANCE_SCALE = 30.0  # a correspondence's logit is minus this times a distance
MOTION_STD = 0.1  # between two frames, as a fraction of the frame's size
NOVEL_DISTANCE = 0.28  # a patch this far from all of the other frame shows something new
MAX_SUBGRID_PATCHES = 1024  # so that time grows linearly with the size of a finer grid


def propagate_masks(
    masks: Float[np.ndarray, "t n"],
    source: Float[np.ndarray, "h w c"],
    target: Float[np.ndarray, "h w c"],
) -> tuple[Float[np.ndarray, "t n"], Float[np.ndarray, " n"]]:
    """Carries `masks` from the frame with the features `source` to the one with `target`.

    Each target patch averages the masks of similar source patches near it. Also returns its
    distance to the best of those, which includes the cost of the motion.
    """
    height, width, channels = target.shape
    flat_target = target.reshape(-1, channels)
    feature_scale = math.sqrt(DISTANCE_SCALE / compute_mean_distance(flat_target))
    positions = make_positions(height, width) / (math.sqrt(2) * MOTION_STD)
    # The squared distance between two of these points is minus their logit.
    keys, queries = (
        np.concatenate([feature_scale * (x - flat_target.mean(axis=0)), positions], axis=-1)
        for x in (source, target)
    )
    source_masks = masks.reshape(-1, height, width)
    propagated = np.empty_like(source_masks)
    distances = np.empty((height, width), np.float32)
    # The subgrids are interleaved, so a patch can always match its own position.
    stride = math.ceil(math.sqrt(height * width / MAX_SUBGRID_PATCHES))
    for y, x in np.ndindex(min(stride, height), min(stride, width)):
        subgrid = np.s_[y::stride, x::stride]
        shape = distances[subgrid].shape
        q, k = (points[subgrid].reshape(-1, channels + 2) for points in (queries, keys))
        logits = 2 * q @ k.T - np.square(k).sum(axis=1)
        max_logits = logits.max(axis=1)
        logits -= max_logits[:, None]
        weights = np.exp(logits.clip(-30, out=logits), out=logits)  # subnormal numbers are slow
        values = source_masks[:, *subgrid].reshape(len(masks), -1)
        propagated[:, *subgrid] = (values @ weights.T).reshape(-1, *shape)
        distances[subgrid] = (np.square(q).sum(axis=1) - max_logits).reshape(shape)
    return normalize_masks(propagated.reshape(masks.shape)), distances.ravel() / DISTANCE_SCALE


def compute_novelty(distances: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Returns 0 for a patch with a close correspondence, and 1 for a patch with none."""
    return (distances / NOVEL_DISTANCE).clip(0, 1) ** 4


def compute_mean_distance(x: Float[np.ndarray, "n c"]) -> float:
    """Returns the mean squared distance between two rows, or a small positive number."""
    return max(2 * float(x.var(axis=0).sum()), 1e-4 * float(np.square(x[0]).sum()), 1e-12)


def make_positions(height: int, width: int) -> Float[np.ndarray, "h w 2"]:
    indices = np.moveaxis(np.indices((height, width), np.float32), 0, -1)
    return (indices + 0.5) / np.float32([height, width])


def normalize_masks(masks: Float[np.ndarray, "t n"]) -> Float[np.ndarray, "t n"]:
    return masks / masks.sum(axis=0).clip(1e-12)


def compute_soft_ious(
    first: Float[np.ndarray, "t n"], second: Float[np.ndarray, "k n"]
) -> Float[np.ndarray, "t k"]:
    return compute_ious(first @ second.T, first.sum(axis=1), second.sum(axis=1))
