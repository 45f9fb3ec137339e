"""Reads a run's config, log records and saved evaluations."""

import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ocd.checkpoints import metadata
from ocd.checkpoints.run_directory import merge_with_defaults, read_config_values
from ocd.config.defaults import flatten_config
from ocd.config.validation import require_condition
from ocd.errors import UserError
from ocd.storage import list_directory
from ocd.weights.files import read_json

VALIDATION_PREFIX = "val/"
EVALUATION_FORMAT_VERSION = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class StoredRun:
    name: str
    directory: Path
    config: dict[str, Any]  # by dotted key, as JSON
    data_fingerprint: str | None  # of the training split
    checksums: dict[str, str]  # of each frozen part's weights
    records: list[dict[str, float]]  # of metrics.jsonl, without non-finite values
    evaluations: list[dict[str, Any]]  # the files of `ocd evaluate`, oldest first

    def list_scored_steps(self) -> list[int]:
        """Returns the steps that have validation metrics or a saved evaluation."""
        steps = {evaluation["protocol"]["step"] for evaluation in self.evaluations}
        for record in self.records:
            if any(key.startswith(VALIDATION_PREFIX) for key in record):
                steps.add(record["step"])
        return sorted(steps)

    def select_step(self, step: int | None) -> int:
        """Checks `step`. For None, returns the latest scored step, or else the last logged one."""
        scored_steps = self.list_scored_steps()
        logged_steps = [int(record["step"]) for record in self.records]
        steps = scored_steps or logged_steps
        require_condition(
            bool(steps), f"{self.directory} has no metrics. Train or evaluate it first."
        )
        if step is None:
            return steps[-1]
        require_condition(
            step in scored_steps or step in logged_steps,
            f"step is {step}, but {self.directory} has no metrics of it. Choose one of: "
            f"{', '.join(map(str, steps))}.",
        )
        return step


def read_run(name: str, directory: Path) -> StoredRun:
    require_condition(
        (directory / "config.json").is_file(),
        f"{directory} is not a run directory: it has no config.json. Give one such as runs/demo.",
    )
    config = merge_with_defaults(read_config_values(directory), str(directory / "config.json"))
    origin = metadata.read_run_origin(directory)
    data = origin.get("data")  # in ocd 0.1, the fingerprint alone
    return StoredRun(
        name,
        directory,
        json.loads(json.dumps(dict(flatten_config(config)), default=lambda value: value.to_dict())),
        data["fingerprint"] if isinstance(data, dict) else data,
        {part: source["sha256"] for part, source in origin.get("frozen", {}).items()},
        _read_records(directory / "metrics.jsonl"),
        _read_evaluations(directory),
    )


def _read_records(path: Path) -> list[dict[str, float]]:
    lines = path.read_bytes().split(b"\n") if path.is_file() else []
    records = []
    for line_number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = _select_finite(json.loads(line))
            records.append(record | {"step": int(record["step"])})
        except (ValueError, AttributeError, KeyError) as error:
            if line_number < len(lines):  # the last line of a live or killed run may be partial
                raise UserError(f"Line {line_number} of {path} is damaged. Restore it.") from error
    return records


def _select_finite(values: dict[str, Any]) -> dict[str, float]:
    return {k: v for k, v in values.items() if isinstance(v, int | float) and math.isfinite(v)}


def _read_evaluations(run: Path) -> list[dict[str, Any]]:
    directory = run / "evaluations"
    names = sorted(list_directory(directory))
    paths = [directory / name for name in names if name.endswith(".json") and name[0] != "."]
    evaluations = []
    for path in sorted(paths, key=lambda path: path.stat().st_mtime):
        try:
            evaluations.append(_read_evaluation(run, path))
        except UserError as error:
            log.warning("Warning: an evaluation is left out. %s", error)
    return evaluations


def _read_evaluation(run: Path, path: Path) -> dict[str, Any]:
    content = read_json(path)
    protocol = content.get("protocol")
    require_condition(
        content.get("format_version") == EVALUATION_FORMAT_VERSION
        and isinstance(content.get("scores"), dict)
        and isinstance(protocol, dict)
        and {"step", "dataset", "split", "images"} <= protocol.keys(),
        f"{path} is not a result of this version of `ocd evaluate`.",
    )
    step = content["protocol"]["step"]
    fingerprints = {
        metadata.read_weights_fingerprint(run, step),
        content["protocol"].get("model_fingerprint"),
    }
    require_condition(
        len(fingerprints - {None}) <= 1,
        f"{path} scored other weights than the run's checkpoint of step {step}.",
    )
    return content | {"scores": _select_finite(content["scores"])}
