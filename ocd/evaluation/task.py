"""The interface between the runner and each group of metrics."""

from dataclasses import asdict
from typing import Any, Protocol

from ml_collections import ConfigDict

from ocd.evaluation.data import EvaluationData
from ocd.evaluation.results import SeedMetrics
from ocd.masks.options import MaskOptions


class Task(Protocol):
    """Computes one group of metrics. Its constructor validates the options that it reads."""

    def compute_metrics(self, data: EvaluationData, seed: int) -> SeedMetrics:
        """Returns the metrics, with one row for each of `data.indices`."""

    def describe_protocol(self, data: EvaluationData) -> dict[str, Any]:
        """Returns the settings that only these metrics depend on, as JSON values."""


def describe_masking(config: ConfigDict, masking: MaskOptions) -> dict[str, Any]:
    """Returns the protocol's entry for the options that differ from the papers', if any does."""
    defaults = asdict(MaskOptions(config.slots.count, False, config.data.size, False))
    overrides = {name: value for name, value in asdict(masking).items() if value != defaults[name]}
    return {"masking": overrides} if overrides else {}
