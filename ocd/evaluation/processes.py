"""Divides work that runs on one device at a time among the processes of a launch."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.experimental.multihost_utils import process_allgather
from tqdm import tqdm

from ocd.errors import UserError
from ocd.runtime import distributed

CHUNK_SIZE = 64  # items for each process between exchanges, which bounds a collective's wait


def map_across_processes[A, B](
    function: Callable[[A], B], items: Sequence[A], description: str, chunk_size: int = CHUNK_SIZE
) -> list[B]:
    """Returns `function` of every item, in every process. Every process must call it.

    A `UserError` in one process is raised in all.
    """
    process_count = distributed.get_process_count()
    step = chunk_size * process_count
    results: list[B] = []
    with tqdm(desc=description, total=len(items), leave=False, disable=None) as progress_bar:
        for chunk in (items[start : start + step] for start in range(0, len(items), step)):
            local_results, error = [], None
            try:
                for item in distributed.get_process_slice(chunk):
                    local_results.append(function(item))
                    progress_bar.update(process_count)
            except UserError as local_error:
                error = local_error
            parts, errors = zip(*_gather_objects((local_results, error)), strict=True)
            if any(errors):
                raise next(filter(None, errors))
            results += [parts[i % process_count][i // process_count] for i in range(len(chunk))]
    return results


def _gather_objects(value: Any) -> list[Any]:
    """Returns each process's `value`."""
    if distributed.get_process_count() == 1:
        return [value]
    content = pickle.dumps(value)
    # Powers of two limit the number of compilations. `pickle.loads` ignores the padding.
    byte_count = 1 << int(distributed.all_reduce_max(len(content).bit_length()))
    buffers = process_allgather(np.frombuffer(content.ljust(byte_count, b"\0"), np.uint8))
    return [pickle.loads(buffer.tobytes()) for buffer in buffers]
