"""Opens a split without a model, as `ocd score` does, and describes one for the protocol."""

from collections.abc import Callable
from typing import Any

from ocd.config.defaults import default_config
from ocd.data.builder import Builder, build_dataset
from ocd.data.dataset import Dataset
from ocd.data.datasets import find_builder, override_data_config, require_masks, resolve_split
from ocd.storage import get_cache_directory

# Part of the protocol: they decide which images are scored, so no preset or default may move them.
DATA_SETTINGS = {
    "name": "auto",
    "size": 224,
    "min_crop": 0.6,
    "held_out": 0.1,
    "train_scenes": 20_000,
    "val_scenes": 512,
}
SYNTHETIC_SIZE = 32


def open_split(
    name: str | None,
    root: str | None,
    masks: str | None,
    split: str | None,
    check_builder: Callable[[Builder], None] = require_masks,
) -> tuple[Builder, Dataset]:
    """`check_builder` raises `UserError`, before the build, if the split cannot be scored."""
    data = default_config().data
    data.update(DATA_SETTINGS | ({"size": SYNTHETIC_SIZE} if name == "synthetic" else {}))
    data = override_data_config(data, name, root, masks)
    builder = find_builder(data, resolve_split(data, split))
    check_builder(builder)
    return builder, build_dataset(builder, get_cache_directory())


def describe_split(builder: Builder, dataset: Dataset) -> dict[str, Any]:
    return {
        "dataset": builder.name,
        "split": builder.split,
        "data_fingerprint": builder.compute_fingerprints()[0],
        "data_build": dataset.directory.name,  # also depends on the ground-truth masks
        "official_images": builder.official_count,
    }
