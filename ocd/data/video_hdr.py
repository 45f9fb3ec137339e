"""Converts HDR video (HLG and PQ, as in ITU-R BT.2100) to sRGB.

FFmpeg's own conversion clips everything above reference white, and takes seconds to initialize.
"""

from functools import cache

import numpy as np
from jaxtyping import Float
from PIL import ImageFilter

PQ, HLG = 16, 18  # transfer characteristics in ITU-T H.273
TABLE_SIZE = 65
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
KNEE = 0.5  # the fraction of reference white above which highlights are compressed
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


@cache
def build_tone_mapping(transfer: int) -> ImageFilter.Color3DLUT:
    """Returns the lookup table from BT.2020 RGB with `transfer`, HLG or PQ, to sRGB."""
    blue, green, red = np.indices(3 * (TABLE_SIZE,)).reshape(3, -1) / (TABLE_SIZE - 1)
    signal = np.stack([red, green, blue], axis=-1)
    nits = _decode_hlg(signal) if transfer == HLG else _decode_pq(signal)
    linear = (nits / REFERENCE_WHITE_NITS @ BT2020_TO_BT709.T).clip(min=0)
    peak = linear.max(axis=-1, keepdims=True).clip(min=KNEE)  # one scale keeps the hue
    linear *= (KNEE + (1 - KNEE) * (peak - KNEE) / (peak + 1 - 2 * KNEE)) / peak
    srgb = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(TABLE_SIZE, srgb.astype(np.float32))


def _decode_hlg(signal: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
    """Returns the light of a 1,000-nit display."""
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, highlights)
    return 1000 * (scene_light @ BT2020_LUMINANCE)[:, None] ** 0.2 * scene_light


def _decode_pq(signal: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)
