"""A dataset as the model sees it: square views of its images, or their cached features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import UInt8

from ocd.data.dataset import Dataset
from ocd.data.images import read_image
from ocd.data.transforms import View, apply_view, sample_crop


@dataclass(frozen=True)
class Views:
    """Entry `image * views_per_image + i` is view i of an image, and view 0 is its centre crop.

    Fixed crops depend on the image's index alone, so that runs with any seed share one cache.
    """

    dataset: Dataset
    size: int
    crops: int = 1  # fixed crops per image; 0 samples a new crop each time
    flip: bool = False
    min_crop: float = 1.0  # of the short side
    cached: Mapping[str, Callable[[int], np.ndarray]] = field(default_factory=dict)  # by batch key
    with_pixels: bool = True
    mirrored_pairs: bool = False  # in a training batch, each odd example mirrors the one before
    excluded: frozenset[int] = frozenset()  # indices of the images that evaluation skips

    @property
    def image_count(self) -> int:
        return len(self.dataset.records)

    @property
    def views_per_image(self) -> int:
        return max(self.crops, 1) * (1 + self.flip)

    def __len__(self) -> int:
        return self.image_count * self.views_per_image

    def load_pixels(
        self, entry: int, rng: np.random.Generator | None = None
    ) -> UInt8[np.ndarray, "s s 3"]:
        """Returns the view with index `entry`. It uses `rng` only if `crops` is 0."""
        image_index, view_index = divmod(entry, self.views_per_image)
        crop_index, flip = divmod(view_index, 1 + self.flip)
        if self.crops:
            rng = np.random.default_rng([image_index, crop_index]) if crop_index else None
        transform = View(sample_crop(rng, self.min_crop) if rng else None, bool(flip))
        return apply_view(
            read_image(self.dataset.records[image_index]["image"]), self.size, transform
        )

    def load_batch(
        self, entries: Sequence[int], rngs: Sequence[np.random.Generator] | None = None
    ) -> dict[str, np.ndarray]:
        """Returns the batch of `entries`. `rngs`, one per entry, sample the random crops."""
        batch = {key: np.stack([read(e) for e in entries]) for key, read in self.cached.items()}
        if self.with_pixels:
            pixels = (
                map(self.load_pixels, entries, rngs) if rngs else map(self.load_pixels, entries)
            )
            batch["image"] = np.stack(list(pixels))
        return batch
