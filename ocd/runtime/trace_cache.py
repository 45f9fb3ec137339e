"""Stores traced programs and shapes on disk, so that a later process need not trace them again.

JAX's compilation cache is keyed by the traced program, so it saves none of the tracing. An entry
here is keyed by what determines the trace: this package's source, the libraries' versions, JAX's
settings, the arguments' shapes, and the caller's `cache_key`. The `repr` of `cache_key` must
identify the function and whatever it closes over.
"""

import hashlib
import json
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any

import einops
import flax
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ocd.runtime.jit import jit
from ocd.storage import hash_json, write_atomically


@dataclass(frozen=True)
class TraceCache:
    directory: Path
    environment_hash: str

    def read_or_create_entry(self, key: Any, create: Callable[[], bytes]) -> bytes:
        """Returns the entry of `key`. One that is missing or fails its checksum is created."""
        path = self.directory / hash_json(self.environment_hash, repr(key))
        with suppress(OSError, zlib.error):
            return zlib.decompress(path.read_bytes())
        content = create()
        with suppress(OSError):  # a read-only cache affects only the speed
            write_atomically(path, zlib.compress(content))
        return content


_active_cache: ContextVar[TraceCache | None] = ContextVar("trace_cache", default=None)


@contextmanager
def use_trace_cache(directory: Path) -> Iterator[None]:
    """Enables the cache for the `compute_shapes` and `jit_cached` calls inside the block.

    The traced functions must run only this package's code, as no other source is hashed.
    """
    token = _active_cache.set(TraceCache(directory, _hash_environment()))
    try:
        yield
    finally:
        _active_cache.reset(token)


def _hash_environment() -> str:
    sources = sorted(filter(Path.is_file, Path(__file__).parents[1].rglob("*.py")))
    return hash_json(
        [hashlib.sha256(path.read_bytes()).hexdigest() for path in sources],
        # A file may be edited between this call and its import. With the modification times,
        # reverting that edit does not restore the key under which the edited code was stored.
        [path.stat().st_mtime_ns for path in sources],
        [sys.version, *(library.__version__ for library in (einops, flax, jax, jax.lib, np))],
        repr([jax.config.values, flax.config, jax.default_backend()]),
    )


def compute_shapes(function: Callable[[], Any], cache_key: Any) -> dict[str, Any]:
    """Returns `jax.eval_shape(function)`, which must be nested dictionaries, none of them empty."""
    trace_cache = _active_cache.get()
    if trace_cache is None:
        return dict(jax.eval_shape(function))

    def serialize_shapes() -> bytes:
        leaves = flatten_dict(jax.eval_shape(function))
        return json.dumps([(path, x.shape, x.dtype.name) for path, x in leaves.items()]).encode()

    records = json.loads(trace_cache.read_or_create_entry(cache_key, serialize_shapes))
    leaves = {tuple(path): jax.ShapeDtypeStruct(shape, dtype) for path, shape, dtype in records}
    return dict(unflatten_dict(leaves))


def jit_cached(
    function: Callable[..., Any], cache_key: Any, static_argnames: str
) -> Callable[..., Any]:
    """Returns `jit(function)`. Give the static arguments by keyword, and the arrays by position."""
    trace_cache = _active_cache.get()
    if trace_cache is None:
        return jit(function, static_argnames=static_argnames)
    lock = threading.Lock()  # so that concurrent first calls share one trace and one compilation

    @cache
    def load_program(structure: Any, array_types: Any, **static_arguments: Any) -> Any:
        def serialize_program() -> bytes:
            export = jax.export.export(jax.jit(function, static_argnames=static_argnames))
            arguments = structure.unflatten(starmap(jax.ShapeDtypeStruct, array_types))
            return bytes(export(*arguments, **static_arguments).serialize())

        key = cache_key, structure, array_types, static_arguments
        content = trace_cache.read_or_create_entry(key, serialize_program)
        return jit(jax.export.deserialize(bytearray(content)).call)

    def call_program(*arguments: Any, **static_arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        array_types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        with lock:
            program = load_program(structure, array_types, **static_arguments)
        return program(*arguments)

    return call_program
