"""Configures glibc's allocator to reuse a step's temporary memory in the next step.

On a CPU, XLA allocates it with malloc at every step. glibc maps a block of that size anew, and the
kernel then zeroes each page, which takes up to 30% of the step.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # mallopt's parameters
DEFAULT_MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 64 * 2**20, M_MMAP_MAX: 65536}
# Only the main arena can grow without mapping, so new threads are made to share it.
RETAINING_MALLOC_OPTIONS = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0, M_ARENA_MAX: 1}
MAX_CORES = 16  # more threads than this would contend for the single arena


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc" or (os.cpu_count() or 1) > MAX_CORES:
        yield
        return
    libc = ctypes.CDLL(None)
    for option in RETAINING_MALLOC_OPTIONS.items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in DEFAULT_MALLOC_OPTIONS.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
