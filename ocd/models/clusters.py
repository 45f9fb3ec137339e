"""Average-linkage clustering of an image's features, which keeps small objects separate."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ocd.models.random_walk import Walk, embed_by_random_walk

MIN_FRAGMENT_GRID_SIZE = 8  # k-means first makes this number squared of fragments to merge
K_MEANS_STEPS = 2
FRAGMENT_WALK = Walk(similarity_scale=30, step_std=0.1, step_count=4)


def get_fragment_grid_size(count: int) -> int:
    return max(MIN_FRAGMENT_GRID_SIZE, math.isqrt(2 * count) + 1)


def cluster_by_average_linkage(
    features: Float[Array, "h w c"], count: int, random_walk: bool = False
) -> Float[Array, "k n"]:
    """Returns a binary cluster-by-patch membership matrix, largest cluster first.

    The feature vectors should have equal norms. With `random_walk`, two fragments are compared by
    where walks from them end, instead of by their features.
    """
    grid_size = get_fragment_grid_size(count)
    channels = features.shape[-1]
    x = features.reshape(-1, channels)
    means = jax.image.resize(features, (grid_size, grid_size, channels), "linear").reshape(
        -1, channels
    )
    fragment_indices = jnp.arange(len(means))
    for _ in range(K_MEANS_STEPS):
        nearest = (x @ means.T - (means**2).sum(axis=1) / 2).argmax(axis=1)
        membership = (fragment_indices[:, None] == nearest).astype(x.dtype)
        sizes = membership.sum(axis=1)
        sums = membership @ x
        means = sums / sizes.clip(1)[:, None]
    if random_walk:
        sums = sizes[:, None] * embed_by_random_walk(features, FRAGMENT_WALK, membership)

    def merge_closest_pair(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Merges the two clusters whose patches have the highest mean dot product."""
        products, sizes, cluster_indices = state
        pair_counts = jnp.triu(jnp.outer(sizes, sizes), 1)
        best = jnp.where(pair_counts > 0, products / pair_counts, -jnp.inf).argmax()
        i, j = jnp.divmod(best, len(sizes))
        products = products.at[i].add(products[j])
        products = products.at[:, i].add(products[:, j])
        merged = (
            products,
            sizes.at[i].add(sizes[j]).at[j].set(0),
            jnp.where(cluster_indices == j, i, cluster_indices),
        )
        return jax.lax.cond((sizes > 0).sum() > count, lambda: merged, lambda: state)

    initial_state = sums @ sums.T, sizes, fragment_indices
    _, sizes, cluster_indices = jax.lax.fori_loop(
        0, len(means) - count, merge_closest_pair, initial_state
    )
    return (jnp.argsort(-sizes)[:count, None] == cluster_indices[nearest]).astype(x.dtype)
