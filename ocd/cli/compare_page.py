"""Writes comparison.html, a self-contained page with the table, the curves and the masks."""

from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import jinja2

from ocd.cli.compare_masks import render_mask_grid
from ocd.config.validation import require_condition
from ocd.evaluation.comparison.formats import build_rows
from ocd.evaluation.comparison.grouping import get_settings
from ocd.evaluation.comparison.measurements import TRAINING, Conditions, get_validation_conditions
from ocd.evaluation.comparison.stored_run import VALIDATION_PREFIX, StoredRun
from ocd.evaluation.comparison.table import Comparison
from ocd.outputs.directory import OutputDirectory
from ocd.outputs.hashing import hash_file
from ocd.outputs.naming import assign_output_names
from ocd.runtime.startup import initialize_jax
from ocd.storage import hash_json
from ocd.training import charts
from ocd.training.report import TEMPLATES

PAGE_NAME = "comparison.html"
MAX_IMAGE_COUNT = 64


def write_page(comparison: Comparison, args: Namespace) -> Path:
    """Writes the page into `--out`, and returns its path."""
    paths = list(assign_output_names(args.images))
    require_condition(
        len(paths) <= MAX_IMAGE_COUNT,
        f"--images has {len(paths)} images, but the limit is {MAX_IMAGE_COUNT}. Give fewer.",
    )
    initialize_jax()
    runs = [run for group in comparison.groups for run in group.runs]
    # The page of the same runs is replaced as they train, but not by that of another --step.
    identities = {run.name: [get_settings(run), run.config["seed"]] for run in runs}
    source = hash_json(identities, args.step, list(map(hash_file, paths)))
    outputs = OutputDirectory(args.out, "compare", args.overwrite, inputs=paths)
    outputs.reserve_names({PAGE_NAME: source})
    templates = TEMPLATES.overlay(loader=jinja2.PackageLoader("ocd.cli", "."))
    page = templates.get_template("comparison.html.jinja").render(
        groups=comparison.groups,
        group_indices={
            run.name: index for index, group in enumerate(comparison.groups) for run in group.runs
        },
        rows=build_rows(comparison.groups, comparison.config_differences, comparison.sections),
        notes=comparison.notes,
        chart_sections=_make_chart_sections(comparison, runs),
        plot=charts,
        masks=render_mask_grid(comparison.groups, paths, args.trust_code),
    )
    outputs.write_file(PAGE_NAME, page.encode(errors="backslashreplace"))
    return args.out / PAGE_NAME


def _make_chart_sections(
    comparison: Comparison, runs: list[StoredRun]
) -> list[tuple[str, list[charts.Chart]]]:
    """Returns charts of the table's logged metrics. Only runs with equal conditions share one."""
    keys = dict.fromkeys(key for section in comparison.sections for key in section.metrics)
    runs_by_conditions: dict[Conditions, list[StoredRun]] = defaultdict(list)
    for run in runs:
        runs_by_conditions[get_validation_conditions(run)].append(run)
    sections = []
    for conditions, members in (runs_by_conditions | {TRAINING: runs}).items():
        prefix = "" if conditions == TRAINING else VALIDATION_PREFIX
        candidates = (_make_chart(key, prefix + key, members) for key in keys)
        if section_charts := [chart for chart in candidates if chart]:
            sections.append((conditions.description, section_charts))
    return sections


def _make_chart(title: str, key: str, runs: list[StoredRun]) -> charts.Chart | None:
    line_keys = {run.name: f"run/{run.name}" for run in runs}
    records = [
        {"step": record["step"], line_keys[run.name]: record[key]}
        for run in runs
        for record in run.records
        if key in record
    ]
    return charts.make_chart(title, records, line_keys)
