"""Locks a run directory against a second trainer. A killed trainer's lock is released."""

import errno
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ocd.errors import UserError
from ocd.storage import is_bucket, list_directory
from ocd.training.resume import NEW_RUN

HEARTBEAT_INTERVAL_SECONDS = 10

log = logging.getLogger(__name__)


@contextmanager
def acquire_run_lock(workdir: Path) -> Iterator[None]:
    path = workdir / ".lock"
    conflict_error = UserError(f"Another trainer is running in {workdir}. {NEW_RUN}")
    lock: AbstractContextManager[object] = _acquire_lease(path, conflict_error)
    try:
        if not is_bucket(path):
            lock = FileLock(path, fallback_to_soft=False).acquire(blocking=False)
    except Timeout as error:
        raise conflict_error from error
    except OSError as error:
        if error.errno != errno.ENOSYS:  # some cluster file systems have no locks either
            raise
    with lock:
        yield


@contextmanager
def _acquire_lease(path: Path, conflict_error: UserError) -> Iterator[None]:
    """Holds a lease on `path`, for buckets and file systems that have no file locks.

    The holder rewrites the file at each heartbeat, so a file that does not change is stale.
    """

    def read_lease() -> str | None:
        return path.read_text() if path.name in list_directory(path.parent) else None

    if (previous_lease := read_lease()) is not None:
        log.info("Checking that the last trainer in %s has stopped", path.parent)
        time.sleep(3 * HEARTBEAT_INTERVAL_SECONDS)
        if read_lease() not in (previous_lease, None):
            raise conflict_error
    path.write_text(owner_id := uuid.uuid4().hex)
    time.sleep(HEARTBEAT_INTERVAL_SECONDS / 5)  # of two that start at once, the later writer wins
    if read_lease() != owner_id:
        raise conflict_error

    def send_heartbeats() -> None:
        for heartbeat_index in count():
            if stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
                return
            with suppress(Exception):  # the next heartbeat may succeed
                if not (read_lease() or owner_id).startswith(owner_id):
                    log.error("ocd: another trainer has taken over %s.", path.parent)
                    os._exit(1)  # immediately, because a checkpoint would mix the two runs
                path.write_text(f"{owner_id} {heartbeat_index}")

    stop_event = threading.Event()
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        heartbeat_thread.join()
        path.unlink(missing_ok=True)
