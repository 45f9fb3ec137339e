"""Initializes Slot Attention as soft k-means on features and position.

A few hundred images are too few to learn grouping from random weights. With this initialization,
training only has to improve on clustering. The architecture is unchanged.
"""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from ocd.errors import UserError
from ocd.models.slot_attention import make_position_grid

LOGIT_SCALE = 15.0  # attention logits are this times a cosine similarity
POSITION_WEIGHT = 0.5  # coordinate of the image's edge, relative to a feature vector's norm


def init_as_k_means(params: dict[str, Any]) -> dict[str, Any]:
    """Returns Slot Attention's random `params` with the k-means values substituted.

    Features, slots and outputs must have the same size.
    """
    flat_params = flatten_dict(params, sep="/")
    _require_params(flat_params, ["iteration/query"])
    size = len(flat_params["iteration/query"])
    eye, zero = np.eye(size), np.zeros((size, size))
    # The y and x coordinates, in [-1, 1], are added to the last two (lowest-variance) channels.
    position = POSITION_WEIGHT * size**0.5 * np.concatenate([eye[-2:], -eye[-2:]])
    gain = (LOGIT_SCALE / size**0.5) ** 0.5
    values: dict[str, Any] = {
        "position/kernel": position,
        "position/bias": 0,
        # The bias shifts the normalized features into the ReLU's linear range.
        "feature_mlp_in/kernel": eye,
        "feature_mlp_in/bias": 3,
        "feature_mlp_out/kernel": eye,
        "feature_mlp_out/bias": -3,
        "iteration/query": gain * eye,
        "iteration/key": gain * eye,
        "iteration/value": eye,
        # The GRU discards its state and outputs the update, halved to keep tanh nearly linear.
        "iteration/gru/input/kernel": np.concatenate([zero, zero, eye / 2], axis=1),
        "iteration/gru/input/bias": np.repeat([0, -4, 0], size),
        "iteration/gru/hidden/kernel": 0,
        "iteration/gru/hidden/bias": 0,
        "iteration/mlp_out/kernel": 0,
        "iteration/mlp_out/bias": 0,
        "out/kernel": eye,
        "out/bias": 0,
    }
    _require_params(flat_params, values)
    for path, value in values.items():
        flat_params[path] = jnp.full(flat_params[path].shape, value, jnp.float32)
    return unflatten_dict(flat_params, sep="/")


def _require_params(flat_params: dict[str, Any], paths: Iterable[str]) -> None:
    if missing := [path for path in paths if path not in flat_params]:
        raise UserError(
            f"slots.init=k_means sets {missing[0]}, which the slot module of slots.name lacks. "
            "Set slots.init=random."
        )


def append_position(features: Float[Array, "*b h w c"]) -> Float[Array, "*b h w c+2"]:
    """Returns unit-norm `features` with each patch's y and x appended, times `POSITION_WEIGHT`."""
    *_, height, width, _ = features.shape
    coordinates = 2 * make_position_grid(height, width)[..., :2] - 1
    coordinates = jnp.broadcast_to(POSITION_WEIGHT * coordinates, (*features.shape[:-1], 2))
    normalized = features / jnp.linalg.norm(features, axis=-1, keepdims=True).clip(1e-6)
    return jnp.concatenate([normalized, coordinates], axis=-1)
