"""Property probes: how well a small network predicts an object's property from its frozen slot."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy.optimize import linear_sum_assignment

from ocd.config.validation import require_condition
from ocd.evaluation.segmentation.scores import compute_contingency_table
from ocd.models.layers import Linear

PROTOCOLS = ("grouped", "coda")
TEST_FRACTION = 0.17
HIDDEN_SIZE = 768
BATCH_SIZE = 256
STEPS = 4000
ROUND_COUNT = 40

Indices = Int[np.ndarray, " _"]


def match_slots(
    true: Int[np.ndarray, "h w"], predicted: Int[np.ndarray, "h w"], slots: int
) -> tuple[Indices, Indices]:
    """Matches objects to slots by Hungarian matching on the masks' cosine similarity.

    Args:
        true: The ground-truth label mask, in which 0 is the background.
        predicted: The slot index of each pixel.
        slots: The slot count. Objects in excess of it are unmatched.

    Returns:
        The labels in `true` of the matched objects, and each one's slot index.

    Example:
        >>> objects, slot_indices = match_slots(true, scene.labels, len(scene.slots))
    """
    true, predicted = np.asarray(true), np.asarray(predicted)
    require_condition(
        true.shape == predicted.shape and 0 <= predicted.min() <= predicted.max() < slots,
        f"Give two label masks of one size, the second with numbers from 0 to {slots - 1}.",
    )
    table = compute_contingency_table(true, predicted)
    table = np.pad(table, [(0, 0), (0, slots - table.shape[1])])
    cosine = table / np.sqrt(np.maximum(np.outer(table.sum(1), table.sum(0)), 1))
    object_labels = 1 + np.flatnonzero(table[1:].any(axis=1))
    objects, slot_indices = linear_sum_assignment(cosine[object_labels], maximize=True)
    return object_labels[objects], slot_indices


def split_groups(groups: Sequence[Any] | np.ndarray, seed: int) -> tuple[Indices, Indices, Indices]:
    """Returns train, validation and test indices. No group is in two of them."""
    names, group = np.unique(groups, return_inverse=True)
    require_condition(len(names) >= 3, "A probe needs objects of at least three videos or scenes.")
    rank = np.random.default_rng(seed).permutation(len(names))[group]
    test_end = max(round(TEST_FRACTION * len(names)), 1)
    validation_end = test_end + max((len(names) - test_end) // 10, 1)
    partition = np.digitize(rank, [test_end, validation_end])
    return (
        np.flatnonzero(partition == 2),
        np.flatnonzero(partition == 1),
        np.flatnonzero(partition == 0),
    )


def probe(
    slots: Float[np.ndarray, "n d"],
    labels: np.ndarray,
    groups: Sequence[Any] | np.ndarray,
    protocol: str = "grouped",
    seed: int = 0,
) -> float:
    """Returns a probe's held-out accuracy in percent or, for float labels, its mean squared error.

    Args:
        slots: One slot for each object.
        labels: Each object's class, or its float regression targets.
        groups: Each object's video or scene.
        protocol: "grouped" splits by group. "coda", as in the authors' code, splits by object, so
            one video's frames can be in both the training and the test split.
        seed: Seed of the split and of training.

    Example:
        >>> accuracy = probe(slots, categories, video_names)
    """
    x, labels = np.asarray(slots, np.float32), np.asarray(labels)
    require_condition(
        protocol in PROTOCOLS, f"The probe is '{protocol}', not {' or '.join(PROTOCOLS)}."
    )
    require_condition(
        x.ndim == 2 and len(x) == len(labels) == len(groups) and bool(np.isfinite(x).all()),
        "Give finite slots [object, channel], with one label and one group for each object.",
    )
    train, validation, test = split_groups(
        groups if protocol == "grouped" else np.arange(len(x)), seed
    )
    is_classification = labels.dtype.kind != "f"
    if is_classification:
        require_condition(
            labels.size == len(x), "Give one class for each object, or floats to regress on."
        )
        classes, y = np.unique(labels.reshape(len(x)), return_inverse=True)
        output_size = len(classes)
    else:
        y = labels.reshape(len(x), -1).astype(np.float32)
        require_condition(bool(np.isfinite(y).all()), "The labels are not finite.")
        output_size = y.shape[1]

    scale: Any = 1.0
    if protocol == "coda":
        train = np.concatenate([train, validation])
        head = Head(0 if is_classification else x.shape[1], output_size)
    else:
        x = _standardize_values(x, train)[0]
        head = Head(HIDDEN_SIZE, output_size)
        if not is_classification:
            y, scale = _standardize_values(y, train)
    data = (x[train], y[train]), (x[validation], y[validation]), x[test]
    with jax.default_matmul_precision("float32"):
        predicted = np.asarray(
            _fit_head(head, protocol == "coda", STEPS, jax.random.key(seed), *data)
        )
    if is_classification:
        return float(100 * np.mean(predicted.argmax(axis=1) == y[test]))
    return float(np.square((predicted - y[test]) * scale).mean())


class Head(nn.Module):
    hidden: int  # 0 makes it linear
    outputs: int

    @nn.compact
    def __call__(self, x: Float[Array, "n d"]) -> Float[Array, "n outputs"]:
        return Linear(self.outputs)(nn.relu(Linear(self.hidden)(x)) if self.hidden else x)


def _standardize_values(values: np.ndarray, indices: Indices) -> tuple[np.ndarray, np.ndarray]:
    scale = values[indices].std(axis=0) + 1e-6
    return (values - values[indices].mean(axis=0)) / scale, scale


@partial(jax.jit, static_argnums=(0, 1, 2))
def _fit_head(
    head: Head, as_coda: bool, steps: int, key: Array, train: Any, validation: Any, test: Array
) -> Float[Array, "n outputs"]:
    """Returns predictions for `test` at the lowest validation loss, or last step if `as_coda`."""
    example_count = len(train[0])
    optimizer = optax.adamw(
        1e-3 if as_coda else optax.cosine_decay_schedule(1e-3, steps), weight_decay=0.01
    )

    def compute_loss(params: Any, x: Array, y: Array) -> Array:
        predicted: Any = head.apply(params, x)
        if y.ndim == 1:
            return optax.softmax_cross_entropy_with_integer_labels(predicted, y).mean()
        return jnp.square(predicted - y).mean()

    def train_step(state: Any, key: Array) -> tuple[Any, None]:
        params, opt_state = state
        if as_coda:  # full batches, and their loss is divided by the batch size a second time
            grads = jax.grad(lambda p: compute_loss(p, *train) / example_count)(params)
        else:
            indices = jax.random.randint(key, (BATCH_SIZE,), 0, example_count)
            grads = jax.grad(compute_loss)(params, train[0][indices], train[1][indices])
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    def run_round(state: Any, keys: Array) -> tuple[Any, Any]:
        state, _ = jax.lax.scan(train_step, state, keys)
        return state, (compute_loss(state[0], *validation), head.apply(state[0], test))

    params = head.init(key, test)
    keys = jax.random.split(key, (ROUND_COUNT, steps // ROUND_COUNT))
    _, (losses, predictions) = jax.lax.scan(run_round, (params, optimizer.init(params)), keys)
    return predictions[-1 if as_coda else losses.argmin()]
