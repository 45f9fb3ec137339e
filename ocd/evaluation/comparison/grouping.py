"""Groups the runs that differ only in seed, and finds the config keys that tell groups apart."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ocd.config.components import is_import_path
from ocd.config.schema import SCHEMA
from ocd.evaluation.comparison.stored_run import StoredRun
from ocd.outputs.redaction import redact_paths
from ocd.storage import hash_json

# A resumable key changes neither the model nor its batches. These can still change a metric.
METRIC_KEY_PREFIXES = (
    "backbone.",
    "base",
    "concepts.",
    "data.",
    "diffusion.",
    "inference.",
    "optimizer.",
    "sampling.",
)
IGNORED_KEYS = {"seed"} | {
    key.name
    for key in SCHEMA.values()
    if key.resumable and not key.name.startswith(METRIC_KEY_PREFIXES)
}
# Each hash of an input's content, and the config keys that only say where that input is.
LOCATION_KEYS = {
    "data (fingerprint)": ("data.name", "data.dir"),
    "backbone (checksum)": ("backbone.source",),
    "base (checksum)": ("base",),
}


@dataclass(frozen=True)
class Group:
    """Runs with equal settings and distinct seeds, at one step."""

    runs: list[StoredRun]
    step: int

    @property
    def name(self) -> str:
        return self.runs[0].name + (f" +{len(self.runs) - 1}" if len(self.runs) > 1 else "")

    @property
    def seeds(self) -> list[int]:
        return [run.config["seed"] for run in self.runs]


def group_runs(runs: Sequence[StoredRun], step: int | None) -> list[Group]:
    """A repeated seed starts another group, since it would understate the spread."""
    members: dict[tuple[str, int, int], list[StoredRun]] = defaultdict(list)
    repeat_counts: Counter[tuple[str, int, int]] = Counter()
    for run in runs:
        key = hash_json(get_settings(run)), run.select_step(step)
        repeat_counts[*key, run.config["seed"]] += 1
        members[*key, repeat_counts[*key, run.config["seed"]]].append(run)
    return [Group(group, group_step) for (_, group_step, _), group in members.items()]


def get_settings(run: StoredRun) -> dict[str, Any]:
    """Returns what can affect the run's metrics at a step, with hashes instead of locations."""
    config = {key: value for key, value in run.config.items() if key not in IGNORED_KEYS}
    if config["optimizer.decay"] == "constant":
        config["optimizer.decay_steps"] = None
    config["data.masks"] = get_masks_location(run)
    if run.data_fingerprint:
        base_checksums = {k: v for k, v in run.checksums.items() if k != "backbone"}
        config["data (fingerprint)"] = run.data_fingerprint
        config["backbone (checksum)"] = run.checksums.get("backbone", "")[:16] or None
        config["base (checksum)"] = hash_json(base_checksums) if base_checksums else None
        for keys in LOCATION_KEYS.values():
            for key in keys:
                if not is_import_path(config[key]):
                    del config[key]
    return dict(_flatten_dictionaries(config))


def get_masks_location(run: StoredRun) -> str:
    """Returns `data.masks`, relative to `data.dir` if it is inside. No fingerprint covers it."""
    return run.config["data.masks"].removeprefix(run.config["data.dir"] + "/")


def find_config_differences(groups: Sequence[Group]) -> dict[str, list[Any]]:
    """Returns each group's value of every key that differs, or None where it does not apply."""
    runs = [group.runs[0] for group in groups]
    settings = [get_settings(run) for run in runs]
    differences = {}
    for key in set().union(*settings):
        values = [entries.get(key) for entries in settings]
        if all(value == values[0] for value in values):
            continue
        differences[key] = redact_paths(values)
        if key in LOCATION_KEYS:
            locations = {
                name: redact_paths([run.config[name] for run in runs])
                for name in LOCATION_KEYS[key]
            }
            differences |= {name: row for name, row in locations.items() if len(set(row)) > 1}
            rows = list(zip(*locations.values(), strict=True))
            if len(set(rows)) == len(set(zip(rows, values, strict=True))):
                del differences[key]  # the locations tell the inputs apart
    return dict(sorted(differences.items()))


def _flatten_dictionaries(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_dictionaries(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
