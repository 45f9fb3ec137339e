"""`jax.jit` for the large programs, with the fastest XLA compiler options for the backend."""

import platform
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
from jax.stages import Wrapped

CompilerOptions = dict[str, str | int]

# The default scheduler starts every operation as early as it can, which undoes `remat`.
CPU_OPTIONS: CompilerOptions = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# On x86, Eigen's products and convolutions are faster than YNNPACK's. But they give wrong results
# for some shapes while another thread runs a program (seen in blocked attention, with JAX 0.12.2),
# so only a program that runs alone may use them.
YNNPACK_OPTION = "xla_cpu_experimental_ynn_fusion_type"
GPU_OPTIONS: CompilerOptions = {
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS adds the bias and the residual as it multiplies
    "xla_gpu_dot_merger_threshold_mb": 0,  # a merged query, key and value is copied apart again
}


def jit(
    function: Callable[..., Any],
    training: bool = False,
    runs_alone: bool = False,
    **jit_options: Any,
) -> Wrapped:
    """`runs_alone` promises that no other thread runs a JAX program meanwhile, as in `training`."""
    options = _get_compiler_options(training, runs_alone or training)
    return jax.jit(function, compiler_options=options, **jit_options)


@cache
def _get_compiler_options(training: bool, runs_alone: bool) -> CompilerOptions:
    backend = jax.default_backend()
    options = dict({"cpu": CPU_OPTIONS, "gpu": GPU_OPTIONS}.get(backend, {}))
    is_alone = runs_alone and jax.local_device_count() == 1  # each CPU device has its own thread
    if is_alone and (backend, platform.machine()) == ("cpu", "x86_64"):
        # YNNPACK is faster at the long reductions of a gradient.
        options[YNNPACK_OPTION] = "LIBRARY_FUSION_TYPE_REDUCE" if training else ""
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA's options vary by version; these affect only speed
        return {}
    return options
