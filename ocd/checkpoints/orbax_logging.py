"""Suppresses Orbax's redundant log records while this package uses Orbax."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Orbax logs a traceback for an error that it also raises, and warns of a file that is not needed.
REDUNDANT_MESSAGE = re.compile("_SignalingThread|Metadata file does not exist")
JOIN_TIMEOUT_SECONDS = 5


@contextmanager
def filter_orbax_logs() -> Iterator[None]:
    """Adds a filter to absl's logger, which Orbax logs to, and removes it after the block."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not REDUNDANT_MESSAGE.search(str(record.msg))

    logger = logging.getLogger("absl")
    earlier_threads = set(threading.enumerate())
    logger.addFilter(is_relevant)  # one per block, so that blocks may overlap across threads
    try:
        yield
    except Exception:
        # Orbax raises the first writer thread's error, while the others may still log theirs.
        for thread in set(threading.enumerate()) - earlier_threads:
            if type(thread).__name__ == "_SignalingThread" and thread.is_alive():
                threading.Thread.join(thread, JOIN_TIMEOUT_SECONDS)  # its own join re-raises
        raise
    finally:
        logger.removeFilter(is_relevant)
