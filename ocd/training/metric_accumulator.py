"""Accumulates the metrics since the last log record, and counts non-finite steps."""

import logging
import time
from collections import deque

import jax
import numpy as np

from ocd.errors import UserError
from ocd.method.step_metrics import Metrics
from ocd.runtime import distributed
from ocd.training.metrics_log import LogRecord

MAX_CONSECUTIVE_NONFINITE_STEPS = 10  # the run stops at this count
# Bounds the delay between a signal and its checkpoint, and the memory of the queued batches.
MAX_QUEUED_SECONDS = 2.0

log = logging.getLogger(__name__)


class MetricAccumulator:
    def __init__(self, step: int, unlogged: list[LogRecord]) -> None:
        self._step = step
        self._unlogged = list(unlogged)
        self._consecutive_nonfinite_steps = 0
        self._pending_metrics: deque[Metrics] = deque()
        self._seconds_per_step = MAX_QUEUED_SECONDS  # until a step has been timed
        self.restart_clock()

    def add_metrics(self, metrics: Metrics) -> None:
        """Queues `metrics`, and waits only if the device has `MAX_QUEUED_SECONDS` of work left.

        The newest step stays queued, so the device is never idle.
        """
        self._pending_metrics.append(metrics)
        # Hosts must detect divergence at the same step, so their queues cannot depend on a clock.
        while len(self._pending_metrics) > 1 and (
            len(self._pending_metrics) * self._seconds_per_step > MAX_QUEUED_SECONDS
            or distributed.get_process_count() > 1
        ):
            self._fetch_oldest_metrics()

    def get_unlogged_records(self) -> list[LogRecord]:
        """Waits for the queued steps, and returns the metrics since the last log record.

        Checkpoints store them, so resuming gives the same log.
        """
        while self._pending_metrics:
            self._fetch_oldest_metrics()
        return list(self._unlogged)

    def pop_record(self, batch_size: int) -> LogRecord:
        record = average_records(self.get_unlogged_records())
        self._unlogged = []
        image_count = batch_size * (self._step - self._clock_start_step)
        return record | {
            "images_per_second": image_count / (time.monotonic() - self._clock_start_time)
        }

    def restart_clock(self) -> None:
        self._clock_start_time = time.monotonic()
        self._clock_start_step = self._step

    def _fetch_oldest_metrics(self) -> None:
        record = to_log_record(self._pending_metrics.popleft())
        self._step += 1
        elapsed_seconds = time.monotonic() - self._clock_start_time
        self._seconds_per_step = elapsed_seconds / (self._step - self._clock_start_step)
        if record["skipped_steps"]:
            self._consecutive_nonfinite_steps += 1
        else:
            self._consecutive_nonfinite_steps = 0
        if self._consecutive_nonfinite_steps == MAX_CONSECUTIVE_NONFINITE_STEPS:
            raise make_nonfinite_error(self._step - MAX_CONSECUTIVE_NONFINITE_STEPS)
        if self._consecutive_nonfinite_steps:
            log.warning("Warning: step %d was not finite, and was not applied.", self._step)
        self._unlogged.append(record)


def to_log_record(metrics: Metrics) -> LogRecord:
    return {name: float(value) for name, value in jax.device_get(metrics).items()}


def average_records(records: list[LogRecord]) -> LogRecord:
    """Averages over the applied steps. A loss term that starts late is in only some."""
    applied = [record for record in records if not record["skipped_steps"]]
    names = applied[-1].keys() if applied else ()
    means = {
        name: float(np.mean([record[name] for record in applied if name in record]))
        for name in sorted(names)
    }
    return means | {"skipped_steps": len(records) - len(applied)}


def make_nonfinite_error(step: int) -> UserError:
    return UserError(
        f"The loss or its gradient was not finite in {MAX_CONSECUTIVE_NONFINITE_STEPS} steps "
        f"in a row, after step {step}. "
        "The checkpoints are from before that. To go on from the last with lower learning rates, "
        "start a new run with --config.init_from."
    )
