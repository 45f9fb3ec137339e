"""The progress bar, the metrics log and the report of a run, on the primary process."""

import logging
import time
from pathlib import Path
from typing import Self

from ml_collections import ConfigDict
from tqdm import tqdm

from ocd.evaluation.evaluator import Evaluation
from ocd.outputs.images import serialize_image
from ocd.storage import write_atomically
from ocd.training.callbacks import Callback
from ocd.training.metrics_log import LogRecord, MetricsLog
from ocd.training.report import write_report

REPORT_INTERVAL_SECONDS = 15
PROGRESS_BAR_FORMAT = (
    "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"
)

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self, workdir: Path, config: ConfigDict, step: int, callback: Callback | None = None
    ) -> None:
        self._workdir = workdir
        self._callback = callback
        self._config = config
        self._step = step
        self.metrics = MetricsLog(workdir, step)
        self._evaluation: tuple[int, Evaluation] | None = None
        self.progress_bar = tqdm(disable=True)
        self._last_report_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        self.progress_bar.close()
        try:
            self.metrics.close()
            for problem in self._write_report(running=False):
                log.warning(problem)
        except OSError:
            if not exception_type:  # an earlier exception is more informative
                raise

    def start_reporting(
        self, untrained_metrics: LogRecord | None, evaluation: Evaluation | None
    ) -> None:
        scores = self._record_evaluation(evaluation)
        if untrained_metrics and not self.metrics.records:
            self._write_record(0, untrained_metrics | scores)
        self._write_report(running=True)
        log.info("Report: %s", self._workdir / "report.html")
        steps = self._config.steps
        self.progress_bar = tqdm(
            total=steps,
            initial=self._step,
            bar_format=PROGRESS_BAR_FORMAT,
            smoothing=0.02,
            disable=None,
        )

    def log_step(self, step: int, record: LogRecord, evaluation: Evaluation | None) -> None:
        self._step = step
        config = self._config
        images_per_second = record["images_per_second"]
        status = f"loss {record.get('loss', float('nan')):.4f}, {images_per_second:.4g} images/s"
        self.progress_bar.set_postfix_str(status)
        if self.progress_bar.disable:  # output goes to a file, as under a job scheduler
            remaining_time = tqdm.format_interval(
                (config.steps - step) * config.batch_size / images_per_second
            )
            log.info("step %d/%d, %s, %s left", step, config.steps, status, remaining_time)
        self._write_record(step, record | self._record_evaluation(evaluation))
        if evaluation or time.monotonic() - self._last_report_time > REPORT_INTERVAL_SECONDS:
            self.metrics.flush()
            self._write_report(running=True)

    def _write_record(self, step: int, record: LogRecord) -> None:
        self.metrics.write_record(step, record)
        if self._callback:
            self._callback(step, record)

    def _record_evaluation(self, evaluation: Evaluation | None) -> LogRecord:
        if evaluation is None:
            return {}
        self._evaluation = self._step, evaluation
        means = evaluation.means
        if evaluation.attention_grid:
            content = serialize_image(evaluation.attention_grid)
            write_atomically(self._workdir / "cross_attention.png", content)
        if "mbo_instance" in means:
            scores = means["fg_ari"], means["mbo_instance"], evaluation.image_count
            log.info("step %d: FG-ARI %.1f, mBO %.1f on %d held-out images", self._step, *scores)
        return {f"val/{name}": value for name, value in means.items()}

    def _write_report(self, running: bool) -> list[str]:
        self._last_report_time = time.monotonic()
        records = self.metrics.records
        return write_report(self._workdir, self._config, records, self._evaluation, running)
