"""Masks that need no training: clusters of a frozen backbone's features and their positions."""

import warnings

import numpy as np
from jaxtyping import Float
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import squareform

from ocd.data.memory_budget import reserve_memory

BYTES_PER_PATCH_PAIR = 16  # the distance matrix, and SciPy's float64 copies


def compute_baseline_masks(
    points: Float[np.ndarray, "h w c"], cluster_count: int, seed: int
) -> dict[str, Float[np.ndarray, "k h w"]]:
    patch_count = points.shape[0] * points.shape[1]
    with reserve_memory(BYTES_PER_PATCH_PAIR * patch_count**2):
        return _cluster_points(points, cluster_count, seed)


def _cluster_points(
    points: Float[np.ndarray, "h w c"], cluster_count: int, seed: int
) -> dict[str, Float[np.ndarray, "k h w"]]:
    x = points.reshape(-1, points.shape[-1])
    squared_norms = (x**2).sum(axis=1)
    squared_distances = squareform(
        (squared_norms[:, None] + squared_norms - 2 * x @ x.T).clip(0), checks=False
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of an empty cluster
        _, nearest = kmeans2(x, min(cluster_count, len(x)), iter=20, minit="++", seed=seed)
    labels = {
        "k_means": nearest,
        "ward": fcluster(linkage(np.sqrt(squared_distances), "ward"), cluster_count, "maxclust")
        - 1,
        "average_linkage": fcluster(
            linkage(squared_distances, "average"), cluster_count, "maxclust"
        )
        - 1,
    }
    one_hot = np.eye(cluster_count, dtype=np.float32)
    return {
        name: one_hot[:, assignment.reshape(points.shape[:2])]
        for name, assignment in labels.items()
    }
