"""Self-distillation between an image and its mirror image.

Clustering is noisy, and its noise differs between the two views. Learning to predict the other
view's clusters therefore keeps what they agree on.
"""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from ocd.method.losses.objective import ModelOutputs, Scalar
from ocd.models.clusters import cluster_by_average_linkage
from ocd.models.k_means_init import append_position
from ocd.models.random_walk import Walk, embed_by_random_walk

MAX_LOGIT = 4.8  # of two patches with a cosine similarity of 1
WALK_SIMILARITY_SCALE = 15
WALK_STEP_STD = 0.15


def compute_distillation_loss(
    outputs: ModelOutputs, cluster_count: int, margin: float, walk_steps: int
) -> Scalar:
    assert outputs.slot_inputs is not None
    membership = compute_target_clusters(outputs.features, cluster_count, walk_steps)
    return compute_distillation_error(outputs.slot_inputs, membership, margin)


def compute_target_clusters(
    features: Float[Array, "b h w c"], cluster_count: int, walk_steps: int
) -> Float[Array, "b k n"]:
    """Returns the clusters of each image's mirror image, flipped back.

    Images 2j and 2j + 1 are horizontal flips of each other.
    """
    mirrored = rearrange(features, "(j two) h w c -> j two h w c", two=2)[:, ::-1, :, ::-1]
    mirrored = mirrored.reshape(features.shape)
    if walk_steps:
        walk = Walk(WALK_SIMILARITY_SCALE, WALK_STEP_STD, walk_steps)
        points = jax.vmap(partial(embed_by_random_walk, walk=walk))(mirrored)
        points = points.reshape(*features.shape[:3], -1)
    else:
        points = _normalize_vectors(append_position(mirrored))
    return jax.vmap(partial(cluster_by_average_linkage, count=cluster_count))(points)


def compute_distillation_error(
    inputs: Float[Array, "b n c"], membership: Float[Array, "b k n"], margin: float
) -> Float[Array, ""]:
    """Returns the cross-entropy of predicting which patches share a cluster of `membership`.

    Two patches are predicted to share one if the cosine similarity of their `inputs` to Slot
    Attention is above `margin`.
    """
    import optax  # slow to import, and an encoder does not need it

    student = _normalize_vectors(inputs)
    logits = MAX_LOGIT / (1 - margin) * (student @ student.mT - margin)
    return optax.sigmoid_binary_cross_entropy(logits, membership.mT @ membership).mean()


def _normalize_vectors(x: Float[Array, "*b c"]) -> Float[Array, "*b c"]:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)
