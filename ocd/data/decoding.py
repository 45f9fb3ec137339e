"""Decodes an image file to upright 8-bit pixels, through Pillow, pillow-heif and tifffile."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from jaxtyping import Shaped
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from ocd.data.bit_depth import MAX_SENSOR_VALUE, scale_to_8_bits
from ocd.data.memory_budget import reserve_memory
from ocd.data.pixel_limit import raise_pixel_limit

MAX_PIXELS = 250_000_000
BYTES_PER_PIXEL = 16  # the decoded image, and the copies that rotating it or an overlay makes
EXIF_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SINGLE_PHOTO_FORMATS = ("MPO", "HEIF")  # further frames are previews, depth maps or alternatives
ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
TRACK_REMEDY = "Give it to `ocd track` or `model.track`"

Tag = ExifTags.Base
Tags = Mapping[int, Any]  # of one TIFF page
GDAL_NODATA = 42113
SAMPLE_TAGS = (
    Tag.BitsPerSample,
    Tag.PhotometricInterpretation,
    Tag.PlanarConfiguration,
    Tag.SampleFormat,
    GDAL_NODATA,
)
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # values of PhotometricInterpretation
AUXILIARY_PAGE = 0b101  # NewSubfileType's bits for a reduced copy and for a transparency mask


class DecodeError(ValueError):
    """Gives the cause, and a remedy that suits it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


@contextmanager
def open_image(file: IO[bytes]) -> Iterator[Image.Image]:
    """Opens the file's one image, and reserves the memory to decode it."""
    with raise_pixel_limit(MAX_PIXELS), _open_any_format(file) as image:
        if isinstance(image, TiffImagePlugin.TiffImageFile) and image.is_animated:
            with _open_tiff_page(file) as page:  # Pillow cannot seek past a transparency mask
                image.seek(page.index)
        elif image.format not in SINGLE_PHOTO_FORMATS:
            _check_frame_count(getattr(image, "n_frames", 1), image.format in ANIMATION_FORMATS)
        with _reserve_pixels(image.width * image.height):
            yield image


def _open_any_format(file: IO[bytes]) -> Image.Image:
    header = file.read(8)
    try:
        image: Image.Image = Image.open(file)
    except Image.UnidentifiedImageError:
        file.seek(0)
        if header.startswith(tuple(TiffImagePlugin.PREFIXES)):
            image = _decode_with_tifffile(file)
        elif header[4:] == b"ftyp":
            # Imported on use, and not registered, so that Pillow's global state stays as it is.
            from pillow_heif import HeifImageFile

            image = HeifImageFile(file)
        else:
            raise
    return image


def decode_image(file: IO[bytes]) -> Image.Image:
    """Returns the file's image, upright and with 8 bits per sample."""
    with reserve_memory(), open_image(file) as opened:
        is_truncated = has_16_bit_color(opened)
        is_planar = _get_tags(opened).get(Tag.PlanarConfiguration) == 2
        image = convert_to_8_bits(opened)
        if not is_truncated or np.max(image.getextrema()[:3]) > MAX_SENSOR_VALUE >> 8:
            return image
        # Pillow keeps only each sample's high byte, which has few of a 12-bit sample's bits.
        file.seek(0)
        if is_planar:
            return _decode_with_tifffile(file)
        samples = np.asarray(image).astype(np.uint16) << 8 | _decode_low_bytes(file)
        scaled = convert_samples(samples)
        scaled.info = image.info
        return scaled


def has_16_bit_color(image: Image.Image) -> bool:
    """Returns whether `image` is yet to be loaded, and Pillow would drop its low bytes."""
    return image.mode in ("RGB", "RGBA") and ";16" in _get_raw_mode(image)


def convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Returns `image` with 8 bits per sample, rotated by its EXIF orientation."""
    tags = _get_tags(image)
    image = rotate_upright(image)
    if tags.get(Tag.SampleFormat) == (2,) and image.mode == "L":  # Pillow ignores the sign
        return convert_samples(np.asarray(image).view(np.int8), tags)
    if not image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        return image
    samples = np.asarray(image)
    if tags and image.mode == "I" and tags.get(Tag.SampleFormat) != (2,):
        samples = samples.view(np.uint32)
    elif tags.get(Tag.BitsPerSample) == (16,) and image.mode == "I":
        samples = samples.astype(np.int16)
    return convert_samples(samples, tags)


def convert_samples(samples: Shaped[np.ndarray, "h w *c"], tags: Tags | None = None) -> Image.Image:
    """Converts grey or RGB `samples` of any dtype, with optional alpha and TIFF page `tags`."""
    tags = tags or {}
    color, alpha = np.atleast_3d(samples), None
    if color.shape[2] in (2, 4):
        color, alpha = color[..., :-1], color[..., -1]
    if GDAL_NODATA in tags and color.dtype.kind != "u":
        color = np.where(color == float(tags[GDAL_NODATA]), np.float32("nan"), color)
    pixels = scale_to_8_bits(color, 12 if tags.get(Tag.BitsPerSample) == (12,) else None)
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        pixels = 255 - pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if alpha is not None:
        image.putalpha(Image.fromarray(scale_to_8_bits(alpha)))
    return image


def rotate_upright(image: Image.Image) -> Image.Image:
    # Not ImageOps.exif_transpose, which fails on a photo that has a malformed tag of any kind.
    with raise_pixel_limit(MAX_PIXELS):  # a caller's own image may not be decoded yet
        image.load()
    return _apply_orientation(image, image.getexif().get(Tag.Orientation, 1))


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    if (transposition := EXIF_TRANSPOSITIONS.get(orientation)) is not None:
        image = image.transpose(transposition)
        # Drops the EXIF data, so that the image is rotated only once.
        retained_keys = image.info.keys() & {"transparency", "icc_profile"}
        image.info = {key: image.info[key] for key in retained_keys}
    return image


def check_pixel_count(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise DecodeError(f"it has more than {MAX_PIXELS:,} pixels", "Scale it down")


@contextmanager
def _reserve_pixels(pixel_count: int, bytes_per_pixel: int = BYTES_PER_PIXEL) -> Iterator[None]:
    check_pixel_count(pixel_count)
    with reserve_memory(pixel_count * bytes_per_pixel):
        yield


def _check_frame_count(frame_count: int, is_animation: bool = False) -> None:
    if frame_count > 1:
        remedy = f"{TRACK_REMEDY}, save" if is_animation else "Save"
        raise DecodeError(f"it has {frame_count} frames", f"{remedy} each frame as its own file")


@contextmanager
def _open_tiff_page(file: IO[bytes]) -> Iterator[Any]:
    """Opens a TIFF's one image in tifffile. Thumbnails and pyramid levels do not count."""
    import tifffile  # slow to import

    with tifffile.TiffFile(file, offset=0) as tiff:
        pages: list[Any] = list(tiff.pages)
        if not pages:
            raise ValueError("it is damaged")
        pages = [page for page in pages if not page.subfiletype & AUXILIARY_PAGE] or pages[:1]
        # Some programs do not flag a thumbnail.
        min_area = max(page.imagewidth * page.imagelength for page in pages) / 3
        pages = [page for page in pages if page.imagewidth * page.imagelength >= min_area]
        _check_frame_count(sum(page.imagedepth for page in pages))
        yield pages[0]


def _get_tags(image: Image.Image) -> Tags:
    """Returns a copy of the sample tags, which Pillow drops on rotation or conversion."""
    tags = getattr(image, "tag_v2", {})
    return {tag: tags[tag] for tag in SAMPLE_TAGS if tag in tags}


def _get_raw_mode(image: Image.Image) -> str:
    """Returns the layout of a PNG's or TIFF's stored samples, such as RGB;16B."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF"):
        return ""
    arguments: Any = image.tile[0].args if image.tile else ""
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    return "" if raw_mode.startswith("RGBa") else raw_mode  # with one byte order only


def _decode_low_bytes(file: IO[bytes]) -> Shaped[np.ndarray, "h w c"]:
    """Decodes 16-bit colour in the opposite byte order, in which Pillow keeps the low bytes."""
    with open_image(file) as image:
        assert isinstance(image, ImageFile.ImageFile)
        raw_mode = _get_raw_mode(image)
        swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        channels: list[int] | slice = slice(None)
        if raw_mode == "LA;16B":  # it has no opposite, so its four bytes are read as four channels
            swapped, channels = "RGBA", [1, 1, 1, 3]
        image.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if type(tile.args) is tuple else swapped)
            for tile in image.tile
        ]
        return np.asarray(rotate_upright(image))[..., channels]


def _decode_with_tifffile(file: IO[bytes]) -> Image.Image:
    """Decodes the sample types that Pillow lacks: float and signed colour, float16 and float64."""
    with _open_tiff_page(file) as page:
        tags = {tag.code: tag.value for tag in page.tags}
        color_count = page.samplesperpixel - len(page.extrasamples)
        has_alpha = any(page.extrasamples[:1])
        layouts = [(WHITE_IS_ZERO, 1), (BLACK_IS_ZERO, 1), (RGB, 3)]
        is_multiband = color_count == 1 and page.samplesperpixel > 1 + has_alpha
        if (page.photometric, color_count) not in layouts or is_multiband:
            raise ValueError(f"its {page.samplesperpixel} channels are neither grey nor RGB")
        if page.dtype is None or page.dtype.kind not in "iuf":
            raise ValueError(f"its samples have the type {page.dtype}")
        pixel_count = page.imagewidth * page.imagelength
        with _reserve_pixels(pixel_count, BYTES_PER_PIXEL + 3 * page.nbytes // pixel_count):
            samples = page.asarray()
            samples = np.moveaxis(samples, 0, -1) if page.axes == "SYX" else np.atleast_3d(samples)
            image = convert_samples(samples[..., : color_count + has_alpha], tags)
            return _apply_orientation(image, tags.get(Tag.Orientation, 1))
