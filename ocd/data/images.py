"""Finds and reads images and label masks."""

import io
import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from ocd.data.antialiasing import remove_antialiasing
from ocd.data.bit_depth import is_in_unit_range
from ocd.data.decoding import (
    TRACK_REMEDY,
    DecodeError,
    convert_samples,
    convert_to_8_bits,
    decode_image,
    has_16_bit_color,
    open_image,
    rotate_upright,
)
from ocd.data.file_stats import get_file_stat
from ocd.data.memory_budget import reserve_memory
from ocd.errors import UnreadableFileError, UserError, summarize_error
from ocd.storage import is_transient_error, to_path

IMAGE_SUFFIXES = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|hif|jfif|jpe|jpe?g|mpo|p[gp]m|png|tiff?|webp)", re.I
)
VIDEO_SUFFIXES = re.compile(
    r"\.(3g[2p]|asf|avi|dv|flv|h26[45]|hevc|ivf|m2?ts|m4v|mkv|mov|mp4|mpe?g|mxf|ogv|ts|vob|webm"
    r"|wmv|y4m)",
    re.I,
)
SYSTEM_DIRECTORIES = (
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)
OUTPUT_MARKER = ".ocd-output"  # marks output directories, which are never read as input
ANNOTATIONS_NAME = "annotations.json"  # which `ocd detect` writes, and a dataset may read

log = logging.getLogger(__name__)


def find_images(directory: Path | str) -> list[Path]:
    """Returns the images under `directory` by name, excluding hidden files and ocd's outputs.

    A subdirectory that cannot be listed is skipped, and named in a warning.
    """
    images = []
    for path in find_input_paths(directory):
        if IMAGE_SUFFIXES.fullmatch(path.suffix):
            images.append(path)
        else:
            log.warning("Skipping %s and any images in it: permission denied.", path)
    if not images:
        raise UserError(f"Cannot read any image in {directory}. Change its permissions.")
    return images


def find_input_paths(directory: Path | str) -> list[Path]:
    """Returns the images under `directory`, and the subdirectories that cannot be listed.

    Reading such a subdirectory raises a `UserError`, as for any unreadable image.
    """
    directory = to_path(directory) if isinstance(directory, str) else directory
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Check the path.")
    paths = list(walk_images(directory, ancestors=()))
    if paths == [directory]:
        raise UserError(f"Cannot list {directory}: permission denied. Change its permissions.")
    if not paths and (video := next(walk_images(directory, (), VIDEO_SUFFIXES), None)):
        raise UserError(
            f"There are no images in {directory}, only videos such as {video}. {TRACK_REMEDY}."
        )
    if not paths:
        raise UserError(
            f"There are no images in {directory} or its subdirectories. Give a directory of JPEG, "
            "PNG, HEIC, WebP or TIFF files."
        )
    return paths


def walk_images(
    directory: Path, ancestors: tuple[Path, ...], suffixes: re.Pattern[str] = IMAGE_SUFFIXES
) -> Iterator[Path]:
    """Yields the files with `suffixes`, and the paths that may hold some but cannot be accessed."""
    if (resolved_path := directory.resolve()) in ancestors:
        log.warning("Skipping %s: it is a symlink loop, back to %s.", directory, resolved_path)
        return
    try:
        paths = sorted(directory.iterdir(), key=lambda path: path.name)
    except PermissionError:
        yield directory
        return
    if ancestors and any(path.name == OUTPUT_MARKER for path in paths):
        return
    for path in paths:
        if path.name.startswith(".") or path.name in SYSTEM_DIRECTORIES:
            continue
        try:
            file_stat = get_file_stat(path)
        except PermissionError:
            yield path
            continue
        if file_stat and file_stat.is_directory:
            yield from walk_images(path, (*ancestors, resolved_path), suffixes)
        elif suffixes.fullmatch(path.suffix):
            yield path
        elif file_stat is None and path.is_symlink():
            log.warning("Skipping %s: it is a symlink loop or a broken symlink.", path)


@contextmanager
def report_decode_errors(name: str, remedy: str = "Save it again as JPEG or PNG") -> Iterator[None]:
    """Turns a decoder's exception into a `UserError` that names the file."""
    try:
        yield
    except Exception as error:  # on damaged data, decoders raise nearly every built-in type
        if isinstance(error, CancelledError) or is_transient_error(error):
            raise  # the file is not the cause
        cause = summarize_error(error)
        if isinstance(error, Image.UnidentifiedImageError):
            cause = "it is damaged, or in an unsupported format"
        elif isinstance(error, PermissionError):
            cause, remedy = "permission denied", "Change its permissions"
        elif isinstance(error, DecodeError):
            remedy = error.remedy
        raise UnreadableFileError(
            f"Cannot read {name}: {cause}. {remedy}, or remove it."
        ) from error


def _open_file(source: Path | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def _get_source_name(source: Path | bytes, name: str) -> str:
    return name or ("a stored image" if isinstance(source, bytes) else str(source))


def read_image(source: Path | bytes, name: str = "") -> Image.Image:
    """Returns the image as `to_display_rgb` does. `name` identifies it in error messages."""
    with (
        reserve_memory(),
        report_decode_errors(_get_source_name(source, name)),
        _open_file(source) as file,
    ):
        if not isinstance(source, bytes) and VIDEO_SUFFIXES.fullmatch(source.suffix):
            raise DecodeError("it is a video", TRACK_REMEDY)
        decoded = decode_image(file)
        # `copy` would also drop the file's tags, but it nearly doubles the time for a JPEG.
        return _convert_to_plain_rgb(decoded._new(decoded.im), in_place=True)


def to_image(source: Any) -> Image.Image:
    """Converts a path, a PIL image, or an array of uint8, uint16 or floats in [0, 1] to RGB."""
    if isinstance(source, str | os.PathLike):
        return read_image(to_path(source))
    if isinstance(source, Image.Image):
        with report_decode_errors(str(getattr(source, "filename", "") or "the PIL image")):
            if has_16_bit_color(source) and not getattr(source, "is_animated", False):
                source.fp.seek(0)  # type: ignore[attr-defined]
                return to_display_rgb(decode_image(source.fp))  # type: ignore[attr-defined]
            return to_display_rgb(source)
    return to_display_rgb(convert_samples(_check_image_array(source)))


def _check_image_array(source: Any) -> np.ndarray:
    try:
        array = np.asarray(source)
    except (ValueError, TypeError, RuntimeError):  # ragged lists, or a tensor that is on a GPU
        array = np.asarray(None)
    if not np.can_cast(array.dtype, np.float64):
        raise UserError(
            f"Cannot read this {type(source).__name__} as an image. Give a path, a PIL image or a "
            "NumPy array of real numbers."
        )
    if not array.size or not (array.ndim == 2 or array.shape[2:] in [(1,), (3,), (4,)]):
        raise UserError(
            f"An image has the shape [height, width] or [height, width, 1, 3 or 4], not "
            f"{list(array.shape)}. Put the channels last."
        )
    if array.dtype.kind == "u" and array.itemsize <= 2:
        return array
    values = array.astype(np.float32, copy=False)
    if not is_in_unit_range(float(values.min()), float(values.max())):
        raise UserError(
            f"This {array.dtype} image runs from {values.min():g} to {values.max():g}. Give "
            "uint8, uint16, or floats in [0, 1]."
        )
    return values


def to_image_batch(images: Any) -> UInt8[np.ndarray, "n h w 3"]:
    batch = np.asarray(images)
    if batch.dtype != np.uint8 or batch.shape[3:] != (3,) or not len(batch):
        raise UserError(
            f"Give uint8 [batch, height, width, 3], not {batch.dtype} {list(batch.shape)}."
        )
    return batch


def to_display_rgb(image: Image.Image) -> Image.Image:
    """Returns `image` upright, as 8-bit RGB, with transparency composited on white.

    Of the metadata, `info` keeps only an RGB `icc_profile`, which defines the pixels' colours.
    """
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    return _convert_to_plain_rgb(convert_to_8_bits(image))


def _convert_to_plain_rgb(image: Image.Image, in_place: bool = False) -> Image.Image:
    """Changes `image` only with `in_place`, as it may be the user's."""
    profile = image.info.get("icc_profile")
    is_rgb_profile = isinstance(profile, bytes) and profile[16:19] == b"RGB"
    info: dict[Any, Any] = {"icc_profile": profile} if is_rgb_profile else {}
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    is_plain = type(image) is Image.Image and image.info == info
    if image.mode != "RGB" or not (in_place or is_plain):
        image = image.convert("RGB")  # always a new object, without the file's tags
    image.info = info
    return image


def read_mask(source: Path | bytes, name: str = "") -> Int[np.ndarray, "h w"]:
    """Returns the labels in a palette, 8-bit or 16-bit PNG.

    A file is checked for antialiasing. Bytes are not, as they come from a dataset's records.
    """
    name = _get_source_name(source, name)
    with report_decode_errors(name), _open_file(source) as file, open_image(file) as opened:
        image = rotate_upright(opened)
        mask = np.asarray(image)
        if mask.ndim == 2 and not isinstance(source, bytes):
            mask = _resolve_antialiasing(image, mask)
    if mask.ndim != 2:
        raise UserError(
            f"{name} is a colour image, not a label mask. Save one label per pixel, as a "
            "palette or greyscale PNG."
        )
    return mask.astype(np.uint8) if mask.dtype == bool else mask


def read_stored_mask_shape(content: bytes) -> tuple[int, int]:
    """Returns the height and width of a mask in a dataset's record, without decoding it."""
    with open_image(io.BytesIO(content)) as image:
        return image.height, image.width


def _resolve_antialiasing(
    image: Image.Image, mask: Int[np.ndarray, "h w"]
) -> Int[np.ndarray, "h w"]:
    grey_levels = mask
    if image.mode == "P":  # PNG optimizers store a greyscale image with a palette
        colors = np.reshape(image.getpalette() or [], (-1, 3))
        is_used = np.array(image.histogram()[: len(colors)]) > 0
        if np.ptp(colors[is_used], axis=1).any():
            return mask
        grey_levels = np.asarray(image.convert("L"))
    resolved = remove_antialiasing(grey_levels)
    return mask if resolved is grey_levels else resolved


def read_mask_for_image(
    image: Image.Image, source: Path | bytes, name: str = ""
) -> Int[np.ndarray, "h w"]:
    if (mask := read_mask(source, name)).shape != (image.height, image.width):
        raise UserError(
            f"{_get_source_name(source, name)} is {mask.shape[1]} x {mask.shape[0]}, but its "
            f"image is {image.width} x {image.height}. Save the mask at its image's size."
        )
    return mask


def encode_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
