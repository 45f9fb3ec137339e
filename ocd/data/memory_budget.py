"""Limits how many threads and worker processes work on large images at the same time."""

import multiprocessing
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

THREAD_BUDGET_BYTES = 1_500_000_000  # shared by the threads of one process
WORKER_BUDGET_BYTES = 4_000_000_000  # shared by the worker processes of one parent
LARGE_TASK_BYTES = 2**27
LARGE_BLOCK_BYTES = 2**26  # above glibc's highest threshold for a mapping of its own


@dataclass(eq=False)
class _Task:
    cancelled: threading.Event | None
    worker_lock: ExitStack = field(default_factory=ExitStack)
    has_worker_lock: bool = False


_changed = threading.Condition()
_reserved_bytes: dict[_Task, int] = {}  # in the order of each task's first reservation
_thread_state = threading.local()
_saved_block_size: int | None = None


@contextmanager
def reserve_memory(byte_count: int = 0, cancelled: threading.Event | None = None) -> Iterator[None]:
    """Waits until `byte_count` bytes fit in the budget, and reserves them.

    A thread's nested blocks are one task, which holds its largest reservation until the outermost
    block ends. So `with reserve_memory():` covers the use of every image that is read inside it.

    The oldest task never waits, so a request above the budget runs alone. A block must not wait for
    another thread that reserves memory. Once `cancelled` is set, a reservation inside the block
    raises `CancelledError`.
    """
    outer_task = getattr(_thread_state, "task", None)
    task = _thread_state.task = outer_task or _Task(cancelled)
    try:
        if byte_count > _reserved_bytes.get(task, 0):
            _wait_for_workers(task, byte_count)
            _wait_for_threads(task, byte_count)
        yield
    finally:
        if outer_task is None:
            _thread_state.task = None
            with _changed:
                _reserved_bytes.pop(task, None)
                _update_block_size()
                _changed.notify_all()
            task.worker_lock.close()


def _update_block_size() -> None:
    """Makes Pillow allocate large blocks while a large task runs, and restores its setting after.

    glibc keeps freed blocks of Pillow's usual size in each thread's own arena, so that every
    thread would retain the memory of a whole task. Larger blocks return to the system.
    """
    global _saved_block_size
    has_large_task = max(_reserved_bytes.values(), default=0) >= LARGE_TASK_BYTES
    if has_large_task and _saved_block_size is None:
        _saved_block_size = Image.core.get_block_size()
        Image.core.set_block_size(LARGE_BLOCK_BYTES)
    elif not has_large_task and _saved_block_size is not None:
        Image.core.set_block_size(_saved_block_size)
        _saved_block_size = None


def _wait_for_threads(task: _Task, byte_count: int) -> None:
    def can_proceed() -> bool:
        other_bytes = sum(count for other, count in _reserved_bytes.items() if other is not task)
        is_oldest = next(iter(_reserved_bytes), task) is task
        return is_oldest or other_bytes + byte_count <= THREAD_BUDGET_BYTES

    with _changed:
        _changed.wait_for(can_proceed)
        if task.cancelled and task.cancelled.is_set():
            raise CancelledError
        _reserved_bytes[task] = byte_count
        _update_block_size()


def _wait_for_workers(task: _Task, byte_count: int) -> None:
    """In a pool's worker, takes one of as many file locks as such requests fit in the budget."""
    lock_count = max(WORKER_BUDGET_BYTES // byte_count, 1)
    # Only the main thread, as a lock's holder may go on to wait for the other threads.
    is_main_thread = threading.current_thread() is threading.main_thread()
    is_worker = is_main_thread and multiprocessing.parent_process() is not None
    if is_worker and not task.has_worker_lock and lock_count < (os.cpu_count() or 1):
        from filelock import FileLock  # slow to import

        name = f"ocd-memory-{os.getppid()}-{os.getpid() % lock_count}.lock"
        task.worker_lock.enter_context(FileLock(Path(tempfile.gettempdir(), name)))
        task.has_worker_lock = True
