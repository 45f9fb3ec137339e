"""A built split of a dataset. Kept apart from the builders, as TFDS is slow to import."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Example = dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    """Images and masks stay encoded, since TFDS's decoder changes with what is installed."""

    directory: Path
    records: Sequence[Example]
    has_masks: bool
    properties: Mapping[str, str]  # of the objects, and the key of each in a record
    image_hashes: Sequence[int] = ()  # of each record's original image; empty for generated data

    def get_image_name(self, index: int) -> str:
        return os.fsdecode(self.records[index]["name"])

    def list_image_names(self) -> list[str]:
        return list(map(self.get_image_name, range(len(self.records))))
