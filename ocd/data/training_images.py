"""The record of which images a model was trained on. Checkpoints and exports store it."""

import base64
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ocd.data.dataset import Dataset


@dataclass(frozen=True)
class TrainingImages:
    fingerprint: str | None = None  # of the training split's file names and sizes
    hashes: frozenset[int] | None = None  # None if the model was stored without them
    complete: bool = False  # whether `hashes` covers the model and each `init_from` before it

    @classmethod
    def from_json(cls, value: Any) -> Self:
        """Parses the `data` entry of an origin, which in ocd 0.1 is the fingerprint alone."""
        if value is None or isinstance(value, str):
            return cls(value)
        hashes = np.frombuffer(base64.urlsafe_b64decode(value["image_hashes"]), "<u8")
        return cls(value["fingerprint"], frozenset(hashes.tolist()), value["complete"])

    def to_json(self) -> dict[str, Any]:
        hashes = np.array(sorted(self.hashes or ()), "<u8")
        return {
            "fingerprint": self.fingerprint,
            "complete": self.complete,
            # Standard base64 may start with a slash, and exports redact that as a path.
            "image_hashes": base64.urlsafe_b64encode(hashes.tobytes()).decode(),
        }

    def add_dataset(self, dataset: Dataset, fingerprint: str | None) -> Self:
        """Returns the record after further training on `dataset`."""
        hashes = frozenset(dataset.image_hashes).union(self.hashes or ())
        return type(self)(fingerprint, hashes, self.complete)

    def find_indices(self, dataset: Dataset) -> frozenset[int]:
        """Returns the indices of the images in `dataset` that the model was trained on."""
        hashes = self.hashes or frozenset()
        return frozenset(i for i, value in enumerate(dataset.image_hashes) if value in hashes)
