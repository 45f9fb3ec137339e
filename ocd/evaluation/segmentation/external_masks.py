"""`ocd score`: scores any method's masks with the protocol of `ocd evaluate`."""

from pathlib import Path

from ocd.config.validation import RANGES, check_range
from ocd.evaluation.results import Results, SeedMetrics
from ocd.evaluation.segmentation.mask_directory import describe_masks, score_mask_directory
from ocd.evaluation.splits import describe_split, open_split


def score_masks(
    mask_directory: Path,
    name: str | None,
    root: str | None,
    masks: str | None,
    split: str | None,
    size: int,
) -> Results:
    check_range("size", size, *RANGES["data.score_size"])
    builder, dataset = open_split(name, root, masks, split)
    scores_by_name = score_mask_directory(mask_directory, dataset, size)
    names = list(scores_by_name)
    protocol = describe_masks(mask_directory, names, size) | describe_split(builder, dataset)
    return Results(protocol, names, {0: SeedMetrics(list(scores_by_name.values()))})
