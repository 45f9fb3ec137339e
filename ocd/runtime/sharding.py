"""The device mesh. Batches are sharded over both of its axes, and weights over `fsdp`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ocd.runtime.jit import jit

AXIS_NAMES = ("data", "fsdp")
MIN_SHARDED_SIZE = 2**12  # elements; a smaller array is not worth an all-gather


def make_mesh(device_count: int | None = None, fsdp: int = 1) -> Mesh:
    """Returns a mesh of all processes' devices, or of the first `device_count` local devices."""
    mesh_devices = jax.local_devices()[:device_count] if device_count else jax.devices()
    # Not `jax.make_mesh`, which rejects GPUs of several nodes, and most shapes on a TPU.
    grid = create_device_mesh(
        (len(mesh_devices) // fsdp, fsdp), mesh_devices, allow_split_physical_axes=True
    )
    return Mesh(grid, AXIS_NAMES, (AxisType.Auto,) * 2)


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def get_data_sharding(mesh: Mesh, axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, AXIS_NAMES))


def get_fsdp_sharding(mesh: Mesh, tree: Any) -> Any:
    """Returns shardings that split each array along its longest axis that `fsdp` divides."""
    shard_count = mesh.shape["fsdp"]

    def get_sharding(array: Any) -> NamedSharding:
        divisible_axes = [
            axis for axis, length in enumerate(array.shape) if length % shard_count == 0
        ]
        if shard_count == 1 or array.size < MIN_SHARDED_SIZE or not divisible_axes:
            return get_replicated_sharding(mesh)
        axis = max(divisible_axes, key=lambda axis: array.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, "fsdp"))

    return jax.tree.map(get_sharding, tree)


def get_local_batch_indices(mesh: Mesh, batch_size: int) -> list[int]:
    """Returns the batch indices on this process's devices. On a pod they may be non-contiguous."""
    shards = get_data_sharding(mesh).addressable_devices_indices_map((batch_size,)).values()
    return sorted(index for shard in shards if shard for index in range(batch_size)[shard[0]])


def shard_batch(mesh: Mesh, batch: Any) -> Any:
    """Returns global arrays assembled from each process's local `batch`."""
    return jax.make_array_from_process_local_data(get_data_sharding(mesh), batch)


def put_on_devices(tree: Any, shardings: Any) -> Any:
    """Applies `jax.device_put` without its costly check that all processes pass equal values."""

    def put_array(sharding: NamedSharding, array: Any) -> jax.Array:
        if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
            return jax.device_put(array, sharding)
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    return jax.tree.map(put_array, jax.tree.broadcast(shardings, tree), tree)


def gather_to_host(tree: Any) -> Any:
    """Returns `tree` as unsharded NumPy arrays. Every process must call it."""

    def gather_array(array: jax.Array) -> np.ndarray:
        is_local = array.is_fully_addressable or array.is_fully_replicated
        return np.asarray(array if is_local else process_allgather(array, tiled=True))

    return jax.tree.map(gather_array, tree)


def bind_mesh(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Returns `function` traced under `mesh`, which a fused kernel needs to shard its batch."""

    @wraps(function)
    def call_with_mesh(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*arguments)

    return call_with_mesh


def jit_data_parallel(
    function: Callable[..., Any], mesh: Mesh, runs_alone: bool = False
) -> Callable[[Any, Any], Any]:
    """Compiles `function(params, batch)` with `batch` sharded over `mesh`.

    Every process passes the full batch and receives the full result. `runs_alone` is `jit`'s.
    """

    def call_with_replicated_params(params: Any, batch: Any) -> Any:
        return function(
            jax.lax.with_sharding_constraint(params, get_replicated_sharding(mesh)), batch
        )

    jitted = jit(
        bind_mesh(call_with_replicated_params, mesh),
        runs_alone=runs_alone,
        out_shardings=get_replicated_sharding(mesh),
    )
    return lambda params, batch: gather_to_host(
        jitted(params, put_on_devices(batch, get_data_sharding(mesh)))
    )
