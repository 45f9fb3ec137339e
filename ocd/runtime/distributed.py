"""Coordination of a launch's processes. A single process has index 0 and count 1."""

import os
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all
from jaxtyping import Array, Int

from ocd.errors import UserError
from ocd.runtime.sharding import make_mesh, shard_batch

HEARTBEAT_TIMEOUT_SECONDS = 60  # a process unresponsive for this long terminates the others
LOOPBACK_PREFIXES = ("127.", "localhost:")


def initialize_distributed() -> None:
    """Joins the launch that the environment describes, if any. docs/pods.md lists the variables."""
    cluster = os.environ.get("OCD_CLUSTER")
    address = os.environ.get("OCD_COORDINATOR")
    if jax.distributed.is_initialized() or not (cluster or address):
        return
    # JAX's cluster detection queries a cloud metadata server, so it runs only on a TPU pod.
    options = {} if cluster == "tpu" else _read_launch_options(address)
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    jax.distributed.initialize(**options, heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS)
    # The first collective has a short timeout, so run it while the processes are synchronized.
    wait_at_barrier()


def wait_at_barrier() -> None:
    """Returns once every process has called it."""
    all_reduce_and(True)


def _read_launch_options(address: str | None) -> dict[str, Any]:
    process_count = os.environ.get("OCD_HOSTS", "")
    process_index = os.environ.get("OCD_HOST", "")
    has_valid_index = (
        process_count.isdecimal()
        and process_index.isdecimal()
        and int(process_index) < int(process_count)
    )
    if not (address and address.rpartition(":")[2].isdecimal() and has_valid_index):
        raise UserError(
            "Set OCD_CLUSTER=tpu on a TPU pod. Elsewhere set OCD_COORDINATOR=host:port, "
            "OCD_HOSTS=N, and OCD_HOST to a number from 0 to N - 1."
        )
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address if address.startswith(LOOPBACK_PREFIXES) else None,
        "num_processes": int(process_count),
        "process_id": int(process_index),
        "cluster_detection_method": "deactivate",
    }


def get_process_index() -> int:
    return jax.process_index() if jax.distributed.is_initialized() else 0


def get_process_count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_primary_process() -> bool:
    """Returns whether this is process 0, the only one that writes a run's files."""
    return get_process_index() == 0


def is_single_machine() -> bool:
    return get_process_count() == 1 or os.environ.get("OCD_COORDINATOR", "").startswith(
        LOOPBACK_PREFIXES
    )


def get_process_slice[T](items: Sequence[T]) -> Sequence[T]:
    return items[get_process_index() :: get_process_count()]


def rotate_to_process_slice[T](items: Sequence[T]) -> list[T]:
    """Returns all `items`, rotated to start at this process's contiguous part.

    The caller skips items that another process has completed. Processes therefore divide the work
    if they share a disk or a bucket, each does all of it otherwise, and none blocks on another.
    """
    start = len(items) * get_process_index() // get_process_count()
    return [*items[start:], *items[:start]]


def all_reduce_max(value: int) -> int | Int[Array, ""]:
    """Returns the maximum of `value` across processes. Every process must call it.

    The call is asynchronous: it blocks only when the result is read.
    """
    if get_process_count() == 1:
        return value
    return _compute_max(
        shard_batch(make_mesh(), np.full(jax.local_device_count(), value, np.int32))
    )


def all_reduce_and(condition: bool) -> bool:
    """Returns whether `condition` is true in every process, so that all take the same branch."""
    return not all_reduce_max(int(not condition))


def is_equal_across_processes(value: object) -> bool:
    checksum = zlib.crc32(repr(value).encode()) >> 1
    return all_reduce_and(bool(all_reduce_max(checksum) == checksum))


def broadcast_from_primary(tree: Any) -> Any:
    return broadcast_one_to_all(tree) if get_process_count() > 1 else tree


_compute_max = jax.jit(jnp.max)
