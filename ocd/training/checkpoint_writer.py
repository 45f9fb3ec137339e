"""Writes checkpoints in a background thread during training."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np

from ocd.checkpoints.manager import CheckpointManager
from ocd.errors import UserError, summarize_error
from ocd.runtime import distributed
from ocd.runtime.sharding import gather_to_host


class AsyncCheckpointWriter:
    """Writes one checkpoint at a time. Exiting the context waits for the pending write."""

    def __init__(self, checkpoints: CheckpointManager) -> None:
        self._checkpoints = checkpoints
        self._pool = ThreadPoolExecutor(1)
        self._pending: tuple[int, Future[None]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self._pool.shutdown()
        if not exception_type:
            self.check_pending_write(wait=True)

    def save_checkpoint(
        self, step: int, arrays: dict[str, Any], origin: dict[str, Any], keep: bool
    ) -> None:
        """Gathers `arrays`, which the primary process then writes. Every process must call it."""
        self.check_pending_write(wait=True)
        arrays = gather_to_host(arrays)
        if distributed.is_primary_process():
            copies = jax.tree.map(np.array, arrays)  # a CPU's next step would reuse their memory
            write = self._checkpoints.write_checkpoint
            self._pending = step, self._pool.submit(write, step, copies, origin, keep)

    def check_pending_write(self, wait: bool = False) -> None:
        if self._pending and (wait or self._pending[1].done()):
            step, future = self._pending
            self._pending = None
            if error := future.exception():
                raise UserError(
                    f"Cannot save step {step} in {self._checkpoints.root}: "
                    f"{summarize_error(error)}. If the disk is full, free some space. The same "
                    "command resumes from the earlier checkpoints, which are intact."
                ) from error
