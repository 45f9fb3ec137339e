"""COCO's compressed run-length encoding of a binary mask."""

from typing import Any

import numpy as np
from jaxtyping import Bool
from pycocotools import mask as coco_mask

Rle = dict[str, Any]


def encode_rle(
    box_mask: Bool[np.ndarray, "height width"],
    box: tuple[int, int, int, int],
    image_size: tuple[int, int],
) -> Rle:
    """Returns `{"size": [height, width], "counts": str}` for a mask that is empty outside `box`.

    `box` is x, y, width and height, and `image_size` is the image's height and width.
    """
    x, y, width, height = box
    mask = np.zeros(image_size, np.uint8, order="F")  # pycocotools' order
    mask[y : y + height, x : x + width] = box_mask
    encoded = coco_mask.encode(mask)
    return {"size": [int(size) for size in image_size], "counts": encoded["counts"].decode("ascii")}
