"""Describes patches, or groups of them, by where a random walk from each ends.

A walk steps to nearby patches with similar features. It spreads over an object whose parts differ
gradually, and seldom reaches a distant object of the same kind. The descriptions are square roots
of probabilities, so they have unit norm, and their dot product is a Bhattacharyya coefficient.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Walk(NamedTuple):
    similarity_scale: float  # a step's logit is this times a cosine similarity
    step_std: float  # of a step's length along each axis, as a fraction of the image's size
    step_count: int


def embed_by_random_walk(
    features: Float[Array, "h w c"], walk: Walk, membership: Float[Array, "m n"] | None = None
) -> Float[Array, "m m"]:
    """Returns the description of each patch, or of each group of the binary `membership`."""
    height, width, channels = features.shape
    x = features.reshape(-1, channels)
    y_kernel, x_kernel = (make_step_kernel(size, walk.step_std) for size in (height, width))
    if membership is None:
        proximity = jnp.kron(y_kernel, x_kernel)
    else:
        x = membership @ x
        blurred = y_kernel @ membership.reshape(-1, height, width) @ x_kernel
        proximity = blurred.reshape(membership.shape) @ membership.T
    x /= jnp.linalg.norm(x, axis=-1, keepdims=True).clip(1e-6)
    weights = proximity * jnp.exp(walk.similarity_scale * (x @ x.T - 1))
    transitions = weights / weights.sum(axis=1, keepdims=True).clip(1e-12)  # a group may be empty
    return jnp.sqrt(jnp.linalg.matrix_power(transitions, walk.step_count))


def make_step_kernel(size: int, step_std: float) -> Float[np.ndarray, "size size"]:
    """Returns the Gaussian weight of a step between two positions along one axis."""
    positions = np.arange(size, dtype=np.float32) / size
    return np.exp(-((positions[:, None] - positions) ** 2) / (2 * step_std**2))
