"""Writes a run's metrics to metrics.jsonl and TensorBoard."""

import json
import tempfile
from pathlib import Path

from tensorboardX import SummaryWriter

from ocd import storage

LogRecord = dict[str, float]


class MetricsLog:
    """The log of a run. Opening it drops the records after `step`, which a resumed run rewrites.

    A file in a bucket cannot be appended to, so there `flush` uploads a local staging directory.
    """

    def __init__(self, workdir: Path, step: int) -> None:
        self._workdir = workdir
        path = workdir / "metrics.jsonl"
        text = (
            path.read_text(encoding="utf-8") if path.name in storage.list_directory(workdir) else ""
        )
        complete_lines = text.split("\n")[:-1]  # a killed run can leave a partial line
        records = map(json.loads, complete_lines)
        self.records: list[LogRecord] = [record for record in records if record["step"] <= step]
        self._staging_directory = (
            tempfile.TemporaryDirectory() if storage.is_bucket(workdir) else None
        )
        self._path = (
            Path(self._staging_directory.name, path.name) if self._staging_directory else path
        )
        storage.write_atomically(
            self._path, "".join(json.dumps(record) + "\n" for record in self.records)
        )
        purge_step = step + 1 if self.records else None
        self._summary_writer = SummaryWriter(str(self._path.parent), purge_step=purge_step)

    def write_record(self, step: int, metrics: LogRecord) -> None:
        self.records.append({"step": step, **metrics})
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.records[-1]) + "\n")
        for name, value in metrics.items():
            self._summary_writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self._summary_writer.flush()
        if self._staging_directory:
            storage.copy_directory(self._path.parent, self._workdir)
        else:
            storage.sync_to_disk(self._path)

    def close(self) -> None:
        self._summary_writer.close()
        self.flush()
        if self._staging_directory:
            self._staging_directory.cleanup()
