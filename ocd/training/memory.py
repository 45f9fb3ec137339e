"""Measures device memory, and estimates what a training step needs without compiling it."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from ocd.method.encoder import Batch
from ocd.method.method import Method, Params
from ocd.runtime import distributed

GIB = 2**30
USABLE_MEMORY_FRACTION = 0.95  # the rest is for fragmentation and prefetched batches
# XLA recomputes many residuals inside fused kernels. This fraction is below those of the papers'
# presets, so that the estimate does not exclude a setting that fits.
STORED_RESIDUAL_FRACTION = 0.25
MAX_REDUCED_KIB = 2**31 - 1  # `all_reduce_max` reduces int32


def get_device_memory_bytes() -> float:
    if jax.default_backend() == "cpu":  # simulated devices share the machine's memory
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / jax.local_device_count()
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def is_out_of_memory(error: jax.errors.JaxRuntimeError) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def all_reduce_max_bytes(byte_count: float) -> float:
    """Returns the maximum across processes, rounded up to KiB. Every process must call it.

    `byte_count` may be negative or infinite. A magnitude of 2 TiB or more counts as infinite.
    """
    kib = math.ceil(max(-MAX_REDUCED_KIB, min(byte_count / 1024, MAX_REDUCED_KIB)))
    kib = int(distributed.all_reduce_max(kib))
    return kib * 1024 if abs(kib) < MAX_REDUCED_KIB else math.copysign(math.inf, kib)


def count_bytes_per_device(tree: Any, shardings: Any) -> int:
    """Returns the bytes that `tree` occupies on each device under `shardings`."""

    def count_shard_bytes(sharding: jax.sharding.Sharding, array: Any) -> int:
        return math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize

    return sum(
        jax.tree.leaves(jax.tree.map(count_shard_bytes, jax.tree.broadcast(shardings, tree), tree))
    )


def count_working_bytes(step: Compiled) -> int:
    """Returns the bytes that `step` allocates on each device, besides its arguments."""
    analysis: Any = step.memory_analysis()
    return (
        analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    )


def estimate_activation_bytes(
    method: Method, trainable: Params, frozen: Params, batch: Batch, contrast: bool
) -> float:
    """Returns a low estimate of the bytes that the backward pass stores for all of `batch`.

    It traces the loss on shapes, which takes seconds where compiling takes minutes.
    """

    def compute_residuals(trainable: Params, frozen: Params, batch: Batch) -> Any:
        batch_indices = jnp.arange(len(jax.tree.leaves(batch)[0]))
        random_inputs = method.sample_random_inputs(jax.random.key(0), batch_indices)
        return jax.vjp(
            lambda params: method.compute_loss(params, frozen, batch, random_inputs, contrast)[0],
            trainable,
        )[1]

    # Residuals with a weight's shape do not shrink with the microbatch.
    weight_shapes = {array.shape for array in jax.tree.leaves((trainable, frozen))}
    residuals = jax.tree.leaves(jax.eval_shape(compute_residuals, trainable, frozen, batch))
    return STORED_RESIDUAL_FRACTION * sum(
        array.size * array.dtype.itemsize for array in residuals if array.shape not in weight_shapes
    )
