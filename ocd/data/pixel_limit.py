"""Raises Pillow's pixel limit while this package decodes an image."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

_lock = threading.Lock()
_active_count = 0
_original_limit: int | None = None


@contextmanager
def raise_pixel_limit(pixel_count: int) -> Iterator[None]:
    """Makes `Image.MAX_IMAGE_PIXELS` at least `pixel_count` inside the block.

    Pillow's default rejects the 200-megapixel photos of phones, and it has no limit per call.
    Blocks may overlap across threads: the last one to exit restores the original limit.
    """
    global _active_count, _original_limit
    with _lock:
        if _active_count == 0:
            _original_limit = Image.MAX_IMAGE_PIXELS
        _active_count += 1
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, pixel_count)
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if _active_count == 0:
                Image.MAX_IMAGE_PIXELS = _original_limit
