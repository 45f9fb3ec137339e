"""Summarizes the groups' metrics, in one section for each set of conditions."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ocd.config.validation import require_condition
from ocd.evaluation.comparison.grouping import Group
from ocd.evaluation.comparison.measurements import Conditions, collect_measurements

SOURCE_ORDER = ("evaluate", "validation", "training")
SEGMENTATION_METRICS = ("fg_ari", "mbo_instance", "mbo_class", "miou_instance")
DEFAULT_METRICS = (
    *SEGMENTATION_METRICS,
    *(f"generated_{name}" for name in SEGMENTATION_METRICS),
    *("video_fg_ari", "video_mbo", "box_ap50", "mask_ap50"),
    *("psnr", "lpips", "fid", "composed_fid", "sampled_fid"),
    *("loss", "training_minutes"),
)


@dataclass(frozen=True)
class Statistic:
    mean: float
    std: float | None  # the sample standard deviation; None for one run
    values: dict[str, float]  # by run name


@dataclass(frozen=True)
class Section:
    source: str
    description: str
    metrics: dict[str, list[Statistic | None]]  # one entry for each group


def build_sections(groups: Sequence[Group], metrics: str | Sequence[str] | None) -> list[Section]:
    # By conditions, metric, group index and run name.
    values: dict[Conditions, dict[str, list[dict[str, float]]]] = defaultdict(
        lambda: defaultdict(lambda: [{} for _ in groups])
    )
    for index, group in enumerate(groups):
        for run in group.runs:
            for conditions, scores in collect_measurements(run, group.step).items():
                for key, value in scores.items():
                    values[conditions][key][index][run.name] = value
    keys = _select_metrics(metrics, [key for rows in values.values() for key in rows])
    description_counts = Counter(conditions.description for conditions in values)
    sections = []
    for conditions in sorted(values, key=lambda entry: SOURCE_ORDER.index(entry.source)):
        rows = values[conditions]
        description = conditions.description
        if description_counts[description] > 1:
            description += f", image set {conditions.id[:8]}"
        selected_keys = [key for key in keys if key in rows]
        if metrics is None and conditions.source == "evaluate":
            selected_keys = selected_keys or list(rows)
        if selected_keys:
            summaries = {key: list(map(_summarize_values, rows[key])) for key in selected_keys}
            sections.append(Section(conditions.source, description, summaries))
    return sections


def _select_metrics(metrics: str | Sequence[str] | None, stored_keys: list[str]) -> list[str]:
    if metrics is None:
        return list(DEFAULT_METRICS)
    keys = [key.strip() for key in metrics.split(",")] if isinstance(metrics, str) else [*metrics]
    choices = list(dict.fromkeys(stored_keys))
    if keys == ["all"]:
        return choices
    require_condition(
        bool(keys) and all(key in choices for key in keys),
        f"metrics is {metrics!r}, but must be 'all' or among the stored metrics: "
        f"{', '.join(choices)}.",
    )
    return keys


def _summarize_values(values: dict[str, float]) -> Statistic | None:
    if not values:
        return None
    std = statistics.stdev(values.values()) if len(values) > 1 else None
    return Statistic(statistics.fmean(values.values()), std, values)
