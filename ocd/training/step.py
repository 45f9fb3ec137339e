"""The training state, and the one jitted step that advances it."""

from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from einops import rearrange
from jax.sharding import Mesh
from jax.stages import Wrapped
from jaxtyping import Array, Bool, Int, Key

from ocd.method.encoder import Batch
from ocd.method.method import Method, Params
from ocd.method.random_inputs import RandomInputs
from ocd.method.step_metrics import Metrics
from ocd.runtime.jit import jit
from ocd.runtime.sharding import (
    bind_mesh,
    get_data_sharding,
    get_fsdp_sharding,
    get_replicated_sharding,
)


@flax.struct.dataclass
class TrainState:
    step: Int[Array, ""]  # the number of steps so far, whether or not they were applied
    trainable: Params
    opt_state: optax.OptState
    # An array, so that one compiled program computes the metrics with and without the update.
    is_dry_run: Bool[Array, ""] | np.bool = np.False_


Step = Callable[[TrainState, Params, Batch], tuple[TrainState, Metrics]]


def init_state(
    method: Method, optimizer: optax.GradientTransformation, key: Key[Array, ""], finetuned: Params
) -> TrainState:
    trainable = method.init(key, finetuned)
    return TrainState(jnp.zeros((), jnp.int32), trainable, optimizer.init(trainable))


def compute_gradients(
    method: Method,
    mesh: Mesh,
    microbatches: int,
    trainable: Params,
    frozen: Params,
    batch: Batch,
    random_inputs: RandomInputs,
    contrast: bool,
) -> tuple[Params, Metrics]:
    """Returns the gradient and the metrics of the batch's loss, averaged over `microbatches`."""

    def compute_microbatch_gradients(
        microbatch: tuple[Batch, RandomInputs],
    ) -> tuple[Params, Metrics]:
        return jax.grad(method.compute_loss, has_aux=True)(trainable, frozen, *microbatch, contrast)

    if microbatches == 1:
        return compute_microbatch_gradients((batch, random_inputs))

    def split_microbatches(array: Array) -> Array:
        # Each microbatch takes a contiguous slice from every device, so no example is transferred.
        stacked = rearrange(array, "(d m b) ... -> m (d b) ...", d=mesh.size, m=microbatches)
        return jax.lax.with_sharding_constraint(stacked, get_data_sharding(mesh, axis=1))

    def accumulate_gradients(
        total: Any, microbatch: tuple[Batch, RandomInputs]
    ) -> tuple[Any, None]:
        result = compute_microbatch_gradients(microbatch)
        return jax.tree.map(lambda a, b: a + b / microbatches, total, result), None

    stacked = jax.tree.map(split_microbatches, (batch, random_inputs))
    first_microbatch = jax.tree.map(lambda array: array[0], stacked)
    zeros = jax.tree.map(
        jnp.zeros_like, jax.eval_shape(compute_microbatch_gradients, first_microbatch)
    )
    return jax.lax.scan(accumulate_gradients, zeros, stacked)[0]


def make_step(
    method: Method,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    shapes: tuple[TrainState, Params],
    key: Key[Array, ""],
    microbatches: int,
    contrast: bool = True,
) -> Wrapped:
    """Returns a `Step` that donates its state and samples random inputs for the global batch.

    `shapes` are those of the state and the frozen tree. A dry run, and a step with a non-finite
    metric or gradient, leave the weights and the optimizer state unchanged.
    """

    def train_step(state: TrainState, frozen: Params, batch: Batch) -> tuple[TrainState, Metrics]:
        batch_indices = jnp.arange(len(jax.tree.leaves(batch)[0]))
        batch_indices = jax.lax.with_sharding_constraint(batch_indices, get_data_sharding(mesh))
        random_inputs = method.sample_random_inputs(
            jax.random.fold_in(key, state.step), batch_indices
        )
        # With FSDP the weights are gathered, so that activations are sharded only by example.
        gathered_trainable, frozen = jax.lax.with_sharding_constraint(
            (state.trainable, frozen), get_replicated_sharding(mesh)
        )
        grads, metrics = compute_gradients(
            method, mesh, microbatches, gathered_trainable, frozen, batch, random_inputs, contrast
        )

        def apply_update() -> tuple[Params, optax.OptState]:
            updates, opt_state = optimizer.update(grads, state.opt_state, state.trainable)
            return optax.apply_updates(state.trainable, updates), opt_state

        metrics |= {"gradient_norm": optax.tree.norm(grads)}
        is_finite = jnp.isfinite(jnp.stack(list(metrics.values()))).all()
        # With `where` instead of `cond`, XLA would copy the optimizer's state at every step.
        next_values = jax.lax.cond(
            is_finite & ~state.is_dry_run, apply_update, lambda: (state.trainable, state.opt_state)
        )
        next_state = TrainState(state.step + 1, *next_values)
        return next_state, metrics | {"skipped_steps": 1.0 - is_finite}

    state_sharding, frozen_sharding = get_fsdp_sharding(mesh, shapes)
    return jit(
        bind_mesh(train_step, mesh),
        training=True,
        in_shardings=(state_sharding, frozen_sharding, get_data_sharding(mesh)),
        out_shardings=(state_sharding, get_replicated_sharding(mesh)),
        donate_argnums=0,
    )
