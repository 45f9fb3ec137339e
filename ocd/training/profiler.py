"""Records a trace of a few steps, for TensorBoard's profile plugin or Perfetto."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from ocd import storage

TRACE_STEP_COUNT = 5

log = logging.getLogger(__name__)


@contextmanager
def record_trace(workdir: Path) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as staging_directory:
        with jax.profiler.trace(staging_directory):
            yield
        storage.copy_directory(Path(staging_directory), workdir)
    log.info("Profile: %s", workdir / "plugins/profile")
