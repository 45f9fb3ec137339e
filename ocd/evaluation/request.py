"""The options of an evaluation. The command's flags and Python's keywords are its fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ocd.config.validation import MAX_SEED, check_integer, require_condition

GENERATION = ("composed", "single_slot", "sampled")
METRICS = (
    "segmentation",
    "detection",
    "video",
    "properties",
    "reconstruction",
    "generation",
    *GENERATION,
)
NETWORKS = ("dinov2", "inception", "lpips")
MAX_SEEDS = 100


@dataclass(frozen=True)
class EvaluationRequest:
    dataset: str | None = None
    data: Any = None
    split: str | None = None
    seed: int = 0
    metrics: str | Sequence[str] = "segmentation"
    guidance: float | None = None
    masks: Any = None
    seeds: int = 1
    images: int | None = None
    batch_size: int | None = None
    sampler: str | None = None
    steps: int | None = None
    probe: str = "grouped"
    networks: str | Sequence[str] | None = None  # by default, those that can be loaded
    dinov2: Any = None
    inception_weights: Any = None
    lpips_weights: Any = None
    fid_size: int = 256
    # The options of the masks, for segmentation, detection and video.
    slots: int | str | None = None
    resolution: int | None = None
    refine: bool | None = None
    baselines: bool = True  # only for segmentation

    def __post_init__(self) -> None:
        check_integer("seeds", self.seeds, 1, MAX_SEEDS)
        check_integer("seed", self.seed, 0, MAX_SEED - self.seeds + 1)
        check_integer("fid_size", self.fid_size, 8, 4096)
        for name in ("images", "batch_size"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1, float("inf"))
        require_condition(
            bool(self.requested_metrics), f"Name at least one of the metrics: {', '.join(METRICS)}."
        )

    @property
    def requested_metrics(self) -> list[str]:
        names = _parse_names("metrics", self.metrics, METRICS)
        if "generation" in names:
            names = {*names, *GENERATION} - {"generation"}
        return [name for name in METRICS if name in names]

    @property
    def named_networks(self) -> set[str] | None:
        if self.networks is None:
            return None
        return _parse_names("networks", self.networks, (*NETWORKS, "none")) - {"none"}

    @property
    def generates_images(self) -> bool:
        return bool({"reconstruction", *GENERATION} & set(self.requested_metrics))


def _parse_names(option_name: str, value: str | Sequence[str], choices: Sequence[str]) -> set[str]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else list(value)
    require_condition(
        set(names) <= set(choices),
        f"The {option_name} are '{','.join(names)}', but must be among: {', '.join(choices)}.",
    )
    return set(names)
