"""How a batch divides among devices and microbatches."""

import math

from ml_collections import ConfigDict

from ocd.config.validation import require_condition


def _describe_pairing(config: ConfigDict) -> str:
    """Returns a clause that says why the batch's images are paired, or "" if they are not."""
    if config.contrastive.weight:
        groups = "pairs" if config.contrastive.one_in == 1 else "groups of contrastive.one_in"
        return f", in {groups} for the contrastive term"
    return ", in pairs for self-distillation" if config.distillation_clusters else ""


def get_batch_size_multiple(config: ConfigDict, devices: int, microbatches: int) -> int:
    """Returns the required divisor of `batch_size`. An image pair may not span microbatches."""
    pair_size = 2 if _describe_pairing(config) else 1
    group_size = config.contrastive.one_in if config.contrastive.weight else 1
    if microbatches == 1:
        return math.lcm(pair_size, group_size * devices)
    return math.lcm(pair_size, group_size) * devices * microbatches


def list_microbatch_counts(config: ConfigDict, devices: int) -> list[int]:
    """Returns the valid values of `microbatches`, in ascending order."""
    return [
        count
        for count in range(1, config.batch_size // devices + 1)
        if config.batch_size % get_batch_size_multiple(config, devices, count) == 0
    ]


def check_devices(config: ConfigDict, devices: int) -> None:
    microbatches = config.microbatches or 1  # 0 is chosen later, and 1 is the least restrictive
    multiple = get_batch_size_multiple(config, devices, microbatches)
    pairing = _describe_pairing(config)
    require_condition(
        config.batch_size % multiple == 0,
        f"batch_size ({config.batch_size}) does not divide among {devices} device(s) x "
        f"{microbatches} microbatch(es){pairing}. Make it a multiple of {multiple}.",
    )
    require_condition(
        devices % config.fsdp == 0, f"fsdp ({config.fsdp}) must divide the {devices} device(s)."
    )
