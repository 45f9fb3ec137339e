"""Groups a collection's objects into categories, by k-means on their embeddings."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

CONFIDENT_SCORE = 0.5  # an object with at least this score is rendered on overlays, and categorized
MIN_CATEGORIZED_FRACTION = 0.25  # the best-scored objects are categorized whatever their score
MAX_SAMPLE_SIZE = 5000
MAX_CATEGORY_COUNT = 24
K_MEANS_STEPS = 20
CHUNK_SIZE = 8192


class Cluster(NamedTuple):
    size: int  # the number of categorized objects that are nearest to its centroid
    sampled_indices: Int[np.ndarray, " m"]  # of its sampled objects, nearest to the centroid first


def cluster_objects(
    embeddings: Float[np.ndarray, "n d"], scores: Float[np.ndarray, " n"]
) -> list[Cluster]:
    """Returns clusters of the well-scored objects, largest first. A sample fits the centroids."""
    from scipy.cluster.vq import kmeans2  # slow to import

    min_score = min(CONFIDENT_SCORE, np.quantile(scores, 1 - MIN_CATEGORIZED_FRACTION))
    indices = np.flatnonzero(scores >= min_score)
    rng = np.random.default_rng(0)
    sample_indices = rng.permutation(indices)[:MAX_SAMPLE_SIZE]
    sample = embeddings[sample_indices]
    distinct_count = len({row.tobytes() for row in sample.round(4) + 0})  # -0.0 + 0 is 0.0
    count = min(math.isqrt(len(sample) // 2) + 1, MAX_CATEGORY_COUNT, distinct_count)
    centroids, _ = kmeans2(sample, count, iter=K_MEANS_STEPS, minit="++", rng=rng)

    def compute_affinities(points: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m k"]:
        """Returns a decreasing function of the distance, for points of unit norm."""
        return points @ centroids.T - np.square(centroids).sum(axis=1) / 2

    labels = np.full(len(embeddings), -1)
    for start in range(0, len(indices), CHUNK_SIZE):
        chunk = indices[start : start + CHUNK_SIZE]
        labels[chunk] = compute_affinities(embeddings[chunk]).argmax(axis=1)
    sizes = np.bincount(labels[indices], minlength=count)
    affinities = compute_affinities(sample)
    clusters = []
    for label in np.argsort(-sizes, kind="stable"):
        ordered = sample_indices[np.argsort(-affinities[:, label], kind="stable")]
        if len(members := ordered[labels[ordered] == label]):
            clusters.append(Cluster(int(sizes[label]), members))
    return clusters
