"""The options that `ocd generate` and `ocd edit` share."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from ocd.config.validation import MAX_SEED, check_range
from ocd.inference.generator import SamplingOptions, resolve_sampling_options
from ocd.model import Model


@dataclass(frozen=True)
class GenerationOptions:
    sampling: SamplingOptions
    slots: int | None
    seed: int  # as in `ocd segment`, so that the slots have the same numbers
    variation: int
    overwrite: bool

    def __post_init__(self) -> None:
        check_range("variation", self.variation, 0, MAX_SEED)

    @property
    def encode_options(self) -> dict[str, Any]:
        return {"slots": self.slots, "seed": self.seed}

    def get_noise_seed(self, scene_seed: int) -> int:
        """Returns the seed of the sampler's noise. `variation` changes it, and never the scene."""
        return (scene_seed + self.variation) % (MAX_SEED + 1)


def resolve_generation_options(model: Model, args: Namespace) -> GenerationOptions:
    """Validates the arguments against `model`, whose config supplies the sampling defaults."""
    model.resolve_masking(args.slots, args.seed)
    sampling = resolve_sampling_options(
        model.config, sampler=args.sampler, steps=args.steps, guidance=args.guidance
    )
    return GenerationOptions(sampling, args.slots, args.seed, args.variation, args.overwrite)
