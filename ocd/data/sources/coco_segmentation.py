"""Validates and decodes the `segmentation` field of a COCO annotation.

pycocotools validates nothing: it leaves the pixels after a short RLE uninitialized, and allocates
memory in proportion to a polygon's perimeter.
"""

import reprlib
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from pycocotools import mask as rle

Annotation = dict[str, Any]
Polygon = Float[np.ndarray, " coordinates"]  # x1, y1, x2, y2, ...
MIN_COORDINATE_COUNT = 6


def check_segmentation(annotation: Annotation, height: int, width: int, official: bool) -> None:
    """Raises ValueError, with the cause, unless `annotation` has a mask for an image of this size.

    An `official` file has a few polygons that cover no pixel, and those are accepted.
    """
    segmentation = annotation.get("segmentation")
    if not segmentation:
        raise ValueError("it has no segmentation, and a bounding box cannot be scored")
    if isinstance(segmentation, dict):
        _check_rle(segmentation, height, width)
        return
    parts = _parse_polygons(segmentation)
    polygons = [part for part in parts if len(part) >= MIN_COORDINATE_COUNT]
    for polygon in polygons:
        _check_polygon(polygon, height, width)
    if official:
        return
    if not polygons:
        is_point_or_line = any(map(len, parts)) and annotation.get("area") == 0
        if not is_point_or_line:
            text = reprlib.repr(segmentation)
            raise ValueError(f"its segmentation {text} has no polygon of 3 or more points")
    elif max(polygon.max() for polygon in polygons) <= 1:
        raise ValueError("its coordinates are normalized to [0, 1], but must be in pixels")


def encode_segmentation(segmentation: Any, height: int, width: int) -> dict[str, Any]:
    """Returns the compressed RLE of a segmentation that `check_segmentation` accepts."""
    if isinstance(segmentation, dict):
        counts = _parse_counts(segmentation["counts"])
    elif polygons := [p for p in _parse_polygons(segmentation) if len(p) >= MIN_COORDINATE_COUNT]:
        return rle.merge(rle.frPyObjects([p.tolist() for p in polygons], height, width))
    else:
        counts = [height * width]
    return rle.frPyObjects({"size": [height, width], "counts": counts}, height, width)


def decode_rle(code: dict[str, Any]) -> Bool[np.ndarray, "h w"]:
    return rle.decode(code).astype(bool)


def _parse_polygons(segmentation: Any) -> list[Polygon]:
    """Also accepts one polygon without the outer list, and vertices as [x, y] pairs."""
    try:
        parts = [np.asarray(part, np.float64) for part in segmentation]
    except (ValueError, TypeError) as error:
        raise ValueError("its segmentation is neither a list of polygons nor an RLE") from error
    if {part.shape for part in parts} in ({()}, {(2,)}):
        return [np.ravel(parts)]
    return [part.ravel() for part in parts]


def _check_polygon(polygon: Polygon, height: int, width: int) -> None:
    if len(polygon) % 2:
        raise ValueError(f"its polygon has {len(polygon)} coordinates, which are not (x, y) pairs")
    margin = max(height, width)
    if not (-margin <= polygon.min() and polygon.max() <= 2 * margin):  # also rejects NaN
        raise ValueError(
            f"its polygon's coordinates range from {polygon.min():g} to {polygon.max():g}, far "
            f"outside the {width} x {height} image"
        )


def _check_rle(code: dict[str, Any], height: int, width: int) -> None:
    if code.get("size") != [height, width]:
        raise ValueError(f"its RLE has size {code.get('size')}, expected [{height}, {width}]")
    counts = _parse_counts(code.get("counts"))
    if min(counts, default=0) < 0:
        raise ValueError(f"its RLE has the negative count {min(counts)}")
    if sum(counts) != height * width:
        raise ValueError(
            f"its RLE covers {sum(counts)} pixels, but the {width} x {height} image has "
            f"{height * width}"
        )


def _parse_counts(counts: Any) -> list[int]:
    if isinstance(counts, str):
        return _decompress_counts(counts)
    if isinstance(counts, list) and all(isinstance(n, int | float) and n % 1 == 0 for n in counts):
        return list(map(int, counts))
    raise ValueError("its RLE's counts are neither a string nor a list of integers")


def _decompress_counts(text: str) -> list[int]:
    """Decodes signed LEB128 with 5 value bits per character, offset by ord("0").

    From the fourth count on, the stored value is the difference from the count two before it.
    """
    counts: list[int] = []
    value = bit_count = 0
    for character in text:
        if not 0 <= (group := ord(character) - ord("0")) < 64:
            raise ValueError(f"its compressed RLE has the invalid character {character!r}")
        has_next, bits = divmod(group, 32)
        value, bit_count = value | bits << bit_count, bit_count + 5
        if not has_next:
            signed = value - (bits >> 4 << bit_count)
            counts.append(signed + (counts[-2] if len(counts) > 2 else 0))
            value = bit_count = 0
    if bit_count:
        raise ValueError("its compressed RLE is truncated")
    return counts
