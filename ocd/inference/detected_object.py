"""One object that `Model.detect` found."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float


@dataclass(frozen=True, eq=False, repr=False)
class DetectedObject:
    """An object's box, mask, score and embedding, as `Model.detect` returns them.

    Example:
        >>> best = model.detect("photo.jpg")[0]
        >>> x, y, width, height = best.box
        >>> area = best.mask.sum()
    """

    box: tuple[int, int, int, int]  # x, y, width and height in pixels, as in COCO
    box_mask: Bool[np.ndarray, "height width"]  # the mask within `box`
    score: float  # objectness, from 0 to 1
    embedding: Float[np.ndarray, " d"]  # has unit norm, so a dot product is a cosine similarity
    image_size: tuple[int, int]  # the image's height and width

    @property
    def mask(self) -> Bool[np.ndarray, "H W"]:
        """The mask at the image's size. Each access allocates a new array."""
        x, y, width, height = self.box
        mask = np.zeros(self.image_size, bool)
        mask[y : y + height, x : x + width] = self.box_mask
        return mask

    def __repr__(self) -> str:
        return f"DetectedObject(box={self.box}, score={self.score:.2f})"
