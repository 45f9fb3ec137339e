"""Identifies an image by its pixels, independently of its file name, format and metadata."""

import hashlib

import numpy as np
from jaxtyping import UInt8
from PIL import Image

IMAGE_HASH = "image_hash"  # the key under which an example may supply its own hash
SAMPLE_STRIDE = 16


def hash_image(image: Image.Image) -> int:
    """Returns a 64-bit hash of the luminance plane and the color histogram of an RGB image.

    The hash is equal for all eight EXIF orientations, since removing metadata removes that tag.
    Runs store these hashes, so the algorithm must never change.
    """
    luminance = np.asarray(image.convert("L"))
    histogram = np.array(image.histogram(), "<u4").tobytes()
    orientations = [np.rot90(plane, k) for plane in (luminance, luminance[::-1]) for k in range(4)]
    # A subsample selects the canonical orientation, so that usually only one is hashed in full.
    keys = [
        (plane.shape, plane[::SAMPLE_STRIDE, ::SAMPLE_STRIDE].tobytes()) for plane in orientations
    ]
    return min(
        _hash_plane(plane, histogram)
        for plane, key in zip(orientations, keys, strict=True)
        if key == min(keys)
    )


def _hash_plane(plane: UInt8[np.ndarray, "h w"], prefix: bytes) -> int:
    checksum = hashlib.sha256(prefix + np.array(plane.shape, "<u4").tobytes())
    checksum.update(np.ascontiguousarray(plane).data)
    return int.from_bytes(checksum.digest()[:8], "little")
