"""A fixed projection of a frozen backbone's features onto their principal components."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def fit_projection(
    batches: Iterable[Float[np.ndarray, "*b d"]], components: int
) -> dict[str, np.ndarray]:
    """Returns the `mean` and principal `axes`, by decreasing variance, scaled to average 1."""
    count = 0
    total = np.zeros(())
    products = np.zeros(())
    for batch in batches:
        x = batch.reshape(-1, batch.shape[-1]).astype(np.float64)
        count += len(x)
        total = total + x.sum(axis=0)
        products = products + x.T @ x
    mean = total / count
    variances, axes = np.linalg.eigh(products / count - np.outer(mean, mean))
    variances, axes = variances[::-1][:components], axes[:, ::-1][:, :components]
    # LAPACK's eigenvector signs are arbitrary.
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), range(components)])
    axes /= np.sqrt(variances.mean())
    return {"mean": mean.astype(np.float32), "axes": axes.astype(np.float32)}


def project_features(
    projection: dict[str, Array], features: Float[Array, "*b d"]
) -> Float[Array, "*b c"]:
    return jnp.matmul(features - projection["mean"], projection["axes"], precision="float32")
