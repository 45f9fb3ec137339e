"""Process-wide JAX settings. Only the command line applies them; the library does not."""

import os
from contextlib import AbstractContextManager, nullcontext

import jax
from jax.experimental.compilation_cache import compilation_cache

from ocd.runtime import distributed
from ocd.runtime.trace_cache import use_trace_cache
from ocd.storage import get_local_cache_directory

MIN_COMPILE_SECONDS = 0.2


def initialize_jax() -> None:
    """Joins the other processes, and enables the compilation cache unless one is configured."""
    # With one thread, XLA's CPU backend allocates an aligned buffer for each block of attention.
    # glibc 2.36 does not reuse them, which costs gigabytes. With two threads it does not happen.
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1:
        os.environ.setdefault("PJRT_NPROC", "2")
    distributed.initialize_distributed()
    # Only process 0 writes the cache, so processes on other machines would lose synchronization.
    if distributed.is_single_machine() and not jax.config.jax_compilation_cache_dir:
        jax.config.update(
            "jax_compilation_cache_dir", str(get_local_cache_directory() / "compiled")
        )
        jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_SECONDS)
        compilation_cache.reset_cache()  # JAX reads the setting only at its first compilation


def select_trace_cache(trust_code: bool) -> AbstractContextManager[None]:
    """Returns the context in which a command loads its model, with the trace cache if it applies.

    The cache cannot detect changes to a user's components, which `trust_code` admits. It is only
    for a CPU, as `jax.export` refuses some accelerator kernels, such as cuDNN's attention.
    """
    if trust_code or jax.default_backend() != "cpu" or not jax.config.jax_enable_compilation_cache:
        return nullcontext()
    return use_trace_cache(get_local_cache_directory() / "traced")
