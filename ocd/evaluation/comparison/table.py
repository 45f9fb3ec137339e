"""The comparison of runs: `ocd.compare` and its result."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ocd.config.validation import check_integer, require_condition
from ocd.evaluation.comparison import formats
from ocd.evaluation.comparison.grouping import Group, find_config_differences, group_runs
from ocd.evaluation.comparison.sections import build_sections
from ocd.evaluation.comparison.stored_run import read_run
from ocd.storage import is_bucket, normalize_path, to_path

RunPath = str | os.PathLike[str]


def compare(
    runs: RunPath | Iterable[RunPath],
    *,
    step: int | None = None,
    metrics: str | Sequence[str] | None = None,
) -> "Comparison":
    """Compares the metrics that runs have stored, and the config keys that differ.

    Runs that differ only in seed are averaged. No model is loaded, and no code that a run names is
    imported.

    Args:
        runs: Run directories, on a disk or in a bucket.
        step: The step whose metrics are compared. Defaults to each run's latest scored step.
        metrics: Metric keys, as a list or with commas, or "all". Defaults to the main ones.

    Raises:
        UserError: If a directory is not a run, or has no metrics of `step`.

    Example:
        >>> print(ocd.compare(["runs/seed_0", "runs/seed_1", "runs/baseline"]))
    """
    if step is not None:
        check_integer("step", step, 0, math.inf)
    paths = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    require_condition(bool(paths), "runs is empty. Give at least one run directory.")
    stored_runs = [read_run(name, directory) for name, directory in _name_runs(paths).items()]
    return Comparison(group_runs(stored_runs, None if step is None else int(step)), metrics)


class Comparison:
    """The result of `ocd.compare`. Printing it shows the table.

    Args:
        groups: The groups of runs that differ only in seed.
        metrics: As in `ocd.compare`.

    Example:
        >>> latex = ocd.compare(["runs/a", "runs/b"]).format_table("latex")
    """

    def __init__(self, groups: list[Group], metrics: str | Sequence[str] | None = None) -> None:
        self.groups = groups
        self.config_differences = find_config_differences(groups)
        self.sections = build_sections(groups, metrics)
        self.notes = self._list_notes()

    def to_dict(self) -> dict[str, Any]:
        """Returns the object that `ocd compare --json` prints.

        Example:
            >>> metrics = comparison.to_dict()["groups"][0]["results"][0]["metrics"]
            >>> mean = metrics["fg_ari"]["mean"]
        """
        groups = [
            {
                "name": group.name,
                "runs": [run.name for run in group.runs],
                "seeds": group.seeds,
                "step": group.step,
                "config": {key: values[index] for key, values in self.config_differences.items()},
                "results": self._list_results(index),
            }
            for index, group in enumerate(self.groups)
        ]
        return {"groups": groups, "notes": self.notes}

    def format_table(self, format: str = "text") -> str:
        """Returns what `ocd compare --format` prints.

        Args:
            format: "text", "json", "csv" or "latex".

        Example:
            >>> Path("table.csv").write_text(comparison.format_table("csv"))
        """
        require_condition(
            format in formats.FORMATS,
            f"format is {format!r}, but must be one of: {', '.join(formats.FORMATS)}.",
        )
        if format == "json":
            return json.dumps(self.to_dict())
        if format == "csv":
            return formats.format_csv(self.to_dict()["groups"])
        rows = formats.build_rows(self.groups, self.config_differences, self.sections)
        return (formats.format_text if format == "text" else formats.format_latex)(rows, self.notes)

    def __repr__(self) -> str:
        return self.format_table()

    def _list_results(self, group_index: int) -> list[dict[str, Any]]:
        results = []
        for section in self.sections:
            cells = {key: row[group_index] for key, row in section.metrics.items()}
            if metrics := {key: asdict(cell) for key, cell in cells.items() if cell}:
                results.append(
                    {
                        "source": section.source,
                        "conditions": section.description,
                        "metrics": metrics,
                    }
                )
        return results

    def _list_notes(self) -> list[str]:
        notes = []
        if any(len(group.runs) > 1 for group in self.groups):
            notes.append(
                "Cells are the mean ± the sample standard deviation over the runs of a column, "
                "which differ only in seed. n is given if only some of them have the metric."
            )
        if len({group.step for group in self.groups}) > 1:
            notes.append("The columns are at different steps. --step selects one for all.")
        if any(key.startswith("generated_") for part in self.sections for key in part.metrics):
            notes.append("generated_* scores the decoder's masks, the others the attention masks.")
        for group in self.groups:
            for run in group.runs:
                steps = sorted({evaluation["protocol"]["step"] for evaluation in run.evaluations})
                if steps and group.step not in steps:
                    notes.append(
                        f"{run.name} has results of ocd evaluate only at other steps: "
                        f"{', '.join(map(str, steps))}."
                    )
        return notes


def _name_runs(paths: Sequence[RunPath]) -> dict[str, Path]:
    """Returns each distinct directory, by the shortest suffix of its path that is unique."""
    directories: dict[str, Path] = {}
    for path in paths:
        directory = to_path(path) if is_bucket(path) else normalize_path(Path(path))
        key = str(directory if is_bucket(path) else directory.resolve())
        directories.setdefault(key, directory)

    def find_name(directory: Path) -> str:
        others = [other.parts for other in directories.values() if other is not directory]
        length = 1
        while any(parts[-length:] == directory.parts[-length:] for parts in others):
            length += 1
        return "/".join(directory.parts[-length:])

    return {find_name(directory): directory for directory in directories.values()}
