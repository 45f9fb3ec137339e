"""Scales samples of any numeric type to 8 bits. docs/images.md has the rules."""

import numpy as np
from jaxtyping import Shaped, UInt8

SENSOR_BIT_DEPTHS = (8, 10, 12, 14)  # of the data that cameras and scanners put in 16-bit files
MAX_SENSOR_VALUE = 2 ** SENSOR_BIT_DEPTHS[-1] - 1
NO_DATA = 65535  # marks missing or saturated pixels, whatever the depth of the others
UNIT_TOLERANCE = 0.002  # floats may pass [0, 1] by half of an 8-bit level
MIN_COUNT_PEAK = 16  # floats with a lower maximum are not taken for integer counts


def scale_to_8_bits(
    samples: Shaped[np.ndarray, "*shape"], bit_depth: int | None = None
) -> UInt8[np.ndarray, "*shape"]:
    """Scales `samples` to uint8. `bit_depth` is the declared depth of unsigned data below 16."""
    if samples.dtype == np.uint8:
        return samples
    is_float = samples.dtype.kind == "f"
    finite = samples[np.isfinite(samples)] if is_float else samples
    if not finite.size:
        raise ValueError("none of its pixels has a finite value")
    low, high = float(finite.min()), float(finite.max())
    del finite

    if is_float and is_in_unit_range(low, high):
        return _scale_linearly(samples, 0, 1)
    if low >= 0 and high <= 65535 and not (is_float and high < MIN_COUNT_PEAK):
        counts = np.nan_to_num(samples, posinf=high, neginf=0).round() if is_float else samples
        return _scale_counts(counts.astype(np.uint16, copy=False), int(high), bit_depth)
    if samples.dtype.kind in "iu":
        limits = np.iinfo(samples.dtype)
        if high - low > (limits.max - limits.min) / 4:  # the data needs all of the type's bits
            return _scale_linearly(samples, 0 if low >= 0 else limits.min, limits.max)
    return _scale_linearly(samples, low, high)


def is_in_unit_range(low: float, high: float) -> bool:
    return -UNIT_TOLERANCE < low <= high < 1 + UNIT_TOLERANCE


def _scale_counts(
    counts: Shaped[np.ndarray, "*shape"], maximum: int, bit_depth: int | None
) -> UInt8[np.ndarray, "*shape"]:
    if bit_depth is None:
        if maximum == NO_DATA:
            maximum = int(counts.max(where=counts != NO_DATA, initial=0))
        bit_depth = next((depth for depth in SENSOR_BIT_DEPTHS if maximum < 2**depth), 16)
        if bit_depth < 16 and not (counts % 257).any():  # a dark 8-bit image, widened to 16 bits
            bit_depth = 16
    if bit_depth == 16:
        return _scale_linearly(counts, 0, 65535)
    return np.minimum(counts >> (bit_depth - 8), 255).astype(np.uint8)


def _scale_linearly(
    samples: Shaped[np.ndarray, "*shape"], low: float, high: float
) -> UInt8[np.ndarray, "*shape"]:
    """Maps `low` and NaN to 0, and `high` to 255, a few rows at a time to bound the memory."""
    scaled = np.empty(samples.shape, np.uint8)
    for top in range(0, len(samples), 64):
        fractions = (samples[top : top + 64].astype(np.float64) - low) / (high - low or 1)
        scaled[top : top + 64] = (np.nan_to_num(fractions).clip(0, 1) * 255).round()
    return scaled
