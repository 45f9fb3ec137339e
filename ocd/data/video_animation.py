"""Decodes an animated GIF, PNG, WebP or AVIF with Pillow."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from PIL import Image

from ocd.data.decoding import ANIMATION_FORMATS, MAX_PIXELS, check_pixel_count
from ocd.data.images import report_decode_errors, to_display_rgb
from ocd.data.pixel_limit import raise_pixel_limit
from ocd.data.video_frame import Frame, describe_damage
from ocd.errors import UserError

MIN_DURATION_MS, FALLBACK_DURATION_MS = 10, 100  # browsers slow down frames of 10 ms or less


def is_animation(path: Path) -> bool:
    """Returns False for an unreadable file too, which is reported when it is decoded."""
    try:
        with report_decode_errors(str(path)), path.open("rb") as file:
            return bool(getattr(_open_animation(file)[0], "is_animated", False))
    except UserError:
        return False


def decode_animation(path: Path) -> Iterator[Frame]:
    """Yields the readable frames, and then raises `UserError` if any are missing."""
    with path.open("rb") as file:
        with report_decode_errors(str(path)):
            animation, is_damaged = _open_animation(file)
            check_pixel_count(animation.width * animation.height)
        first_index = int(animation.info.get("default_image", False))  # an APNG's poster
        frame_count, time_ms = 0, 0.0
        while True:
            try:
                with report_decode_errors(str(path)), raise_pixel_limit(MAX_PIXELS):
                    if not _seek_frame(animation, first_index + frame_count):
                        break
                    check_pixel_count(animation.width * animation.height)  # a GIF may grow
                    image = to_display_rgb(animation)
            except UserError:
                is_damaged = True
                break
            duration_ms = animation.info.get("duration", 0)
            if duration_ms <= MIN_DURATION_MS and animation.format != "AVIF":
                duration_ms = FALLBACK_DURATION_MS
            yield Frame(
                frame_count, time_ms / 1000, duration_ms / 1000, partial(_return_image, image)
            )
            frame_count, time_ms = frame_count + 1, time_ms + duration_ms
    if is_damaged:
        raise UserError(describe_damage(path, "it is damaged or truncated", frame_count))


def _return_image(image: Image.Image) -> Image.Image:
    return image


def _seek_frame(animation: Image.Image, index: int) -> bool:
    """Returns False after the last frame. A GIF alone does not declare its frame count."""
    try:
        animation.seek(index)
    except EOFError:
        if animation.format != "GIF" and index < getattr(animation, "n_frames", 0):
            raise
        return False
    return True


def _open_animation(file: IO[bytes]) -> tuple[Image.Image, bool]:
    """Returns the image, and whether it is a truncated WebP."""
    header = file.read(12)
    is_webp = header.startswith(b"RIFF") and header.endswith(b"WEBP")
    is_cut = is_webp and file.seek(0, io.SEEK_END) < 8 + int.from_bytes(header[4:8], "little")
    file.seek(0)
    with raise_pixel_limit(MAX_PIXELS):
        source = io.BytesIO(_keep_whole_chunks(file.read())) if is_cut else file
        return Image.open(source, formats=ANIMATION_FORMATS), is_cut


def _keep_whole_chunks(webp: bytes) -> bytes:
    """Drops a truncated WebP's partial chunk, as libwebp would refuse the whole file."""
    end = next_end = 12
    while next_end <= len(webp):
        end = next_end
        size = int.from_bytes(webp[end + 4 : end + 8], "little")
        next_end = end + 8 + size + size % 2
    return b"RIFF" + (end - 8).to_bytes(4, "little") + webp[8:end]
