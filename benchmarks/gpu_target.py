"""Lets XLA compile for a GPU that is absent. It needs JAX's CUDA plugin, and no driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh
from jaxtyping import Array, Float, Int

from ocd.errors import UserError
from ocd.runtime.jit import GPU_OPTIONS
from ocd.runtime.sharding import AXIS_NAMES

MIB = 2**20
POOL_FRACTION = 0.75  # of the device's memory, which JAX allocates from by default
OPAQUE_TARGET = "cu_threefry2x32_ffi"  # any registered kernel; the program never runs

Heads = Float[Array, "b n h d"]
Lengths = Int[Array, " b"] | None


@dataclass(frozen=True)
class Gpu:
    compute_capability: tuple[int, int]
    core_count: int  # of streaming multiprocessors
    threads_per_core: int
    shared_kib_per_core: int
    clock_ghz: float
    l2_cache_mib: int
    memory_mib: int
    gb_per_second: int

    @property
    def pool_bytes(self) -> float:
        return POOL_FRACTION * self.memory_mib * MIB

    def format_target_config(self) -> str:
        """Returns XLA's `GpuTargetConfigProto` as text."""
        major, minor = self.compute_capability
        fields = {
            "core_count": self.core_count,
            "fpus_per_core": 128,
            "clock_rate_ghz": self.clock_ghz,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": self.threads_per_core,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "shared_memory_per_block": 48 * 1024,
            "shared_memory_per_block_optin": (self.shared_kib_per_core - 1) * 1024,
            "shared_memory_per_core": self.shared_kib_per_core * 1024,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "thread_dim_limit_x": 1024,
            "thread_dim_limit_y": 1024,
            "thread_dim_limit_z": 64,
            "l2_cache_size": self.l2_cache_mib * MIB,
            "device_memory_size": self.memory_mib * MIB,
            "memory_bandwidth": self.gb_per_second * 10**9,
            "cuda_compute_capability": f"{{major: {major} minor: {minor}}}",
        }
        device = " ".join(f"{name}: {value}" for name, value in fields.items())
        platform = 'platform_name: "CUDA" dnn_version_info {major: 9 minor: 10}'
        return f"gpu_device_info {{{device}}} {platform}"


GPUS = {
    "h100": Gpu((9, 0), 132, 2048, 228, 1.98, 50, 81_008, 3352),
    "l4": Gpu((8, 9), 58, 1536, 100, 2.04, 48, 22_500, 300),
}


def make_compile_only_mesh(name: str) -> Mesh:
    try:
        topology = topologies.get_topology_desc(
            name, "cuda", target_config=GPUS[name].format_target_config(), topology="1x1x1"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(
            f"Cannot compile for --device={name} ({error}). Run: pip install '.[cuda]'"
        ) from error
    return Mesh(np.reshape(topology.devices, (1, 1)), AXIS_NAMES, (AxisType.Auto,) * 2)


@contextmanager
def trace_for_gpu() -> Iterator[None]:
    """Selects the GPU's compiler options, and replaces cuDNN's attention, which needs a driver."""
    options = GPU_OPTIONS | {"xla_gpu_autotune_level": 0}
    with (
        mock.patch("ocd.runtime.jit._get_compiler_options", lambda *_: options),
        mock.patch("jax.nn.dot_product_attention", _run_opaque_attention),
    ):
        yield


def _run_opaque_attention(
    q: Heads, k: Heads, v: Heads, *, key_value_seq_lengths: Lengths, **_: Any
) -> Heads:
    return _compute_attention(q, k, v, key_value_seq_lengths)


def _call_opaque_kernel(results: list[Any], *operands: Any) -> list[Array]:
    """XLA can neither see into this call nor remove its operands, as it can with a barrier."""
    shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    return list(jax.ffi.ffi_call(OPAQUE_TARGET, shapes)(*jax.tree.leaves(operands)))


@jax.custom_vjp
def _compute_attention(q: Heads, k: Heads, v: Heads, lengths: Lengths) -> Heads:
    return _compute_attention_forward(q, k, v, lengths)[0]


def _compute_attention_forward(
    q: Heads, k: Heads, v: Heads, lengths: Lengths
) -> tuple[Heads, tuple]:
    log_total_shape = jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)
    y, log_total = _call_opaque_kernel([q, log_total_shape], q, k, v, lengths)
    return y, (q, k, v, lengths, y, log_total)


def _compute_attention_backward(residuals: tuple, d_y: Heads) -> tuple[Heads, Heads, Heads, None]:
    q, k, v, *_ = residuals
    workspace = jax.ShapeDtypeStruct(q.shape, jnp.float32)  # to accumulate the queries' gradient
    d_q, d_k, d_v, _ = _call_opaque_kernel([q, k, v, workspace], residuals, d_y)
    return d_q, d_k, d_v, None


_compute_attention.defvjp(_compute_attention_forward, _compute_attention_backward)
