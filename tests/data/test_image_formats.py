"""Bit depths, formats, frames and metadata. tifffile and OpenCV write the files."""

import io
import subprocess
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from support import make_image

from ocd import UserError
from ocd.data.images import encode_png, find_images, read_image, to_image

COLOR = np.asarray(make_image(0))
GREY = np.array(make_image(0).convert("L"))
GREY[0, :2] = 0, 255


def encode_tiff(samples, **options):
    options.setdefault("photometric", "rgb" if samples.ndim == 3 else "minisblack")
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return buffer.getvalue()


def encode_with_opencv(samples, suffix):
    return cv2.imencode(suffix, samples[..., ::-1] if samples.ndim == 3 else samples)[1].tobytes()


def assert_pixels_equal(image, expected):
    np.testing.assert_array_equal(image, Image.fromarray(expected).convert("RGB"))


READERS = {
    "png": lambda samples: read_image(encode_with_opencv(samples, ".png")),
    "lzw_tiff": lambda samples: read_image(encode_with_opencv(samples, ".tiff")),
    "tiff": lambda samples: read_image(encode_tiff(samples, rowsperstrip=7)),
    "big_endian_tiff": lambda samples: read_image(encode_tiff(samples, byteorder=">")),
    "array": to_image,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("expected", [GREY, COLOR], ids=["grey", "color"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_data_of_any_depth_in_16_bits_gives_the_8_bit_image(reader, expected, bit_depth):
    samples = (expected * ((2**bit_depth - 1) / 255)).round().astype(np.uint16)
    assert_pixels_equal(READERS[reader](samples), expected)


@given(st.sampled_from([10, 12, 14]), st.integers(0, 1000))
def test_read_image_keeps_the_high_bits_of_sensor_data(bit_depth, seed):
    low_bits = np.random.default_rng(seed).integers(2 ** (bit_depth - 8), size=GREY.shape)
    samples = GREY.astype(int) * 2 ** (bit_depth - 8) + low_bits
    assert_pixels_equal(read_image(encode_png(samples.astype(np.uint16))), GREY)


def test_read_image_scales_12_bit_planar_color():
    planes = np.moveaxis(COLOR, -1, 0).astype(np.uint16) * 16
    content = encode_tiff(planes, planarconfig="separate", compression="zlib")
    assert_pixels_equal(read_image(content), COLOR)


def test_read_image_scales_alpha_apart_from_12_bit_color():
    samples = np.dstack([COLOR.astype(np.uint16) * 16, np.full_like(GREY, 65535, np.uint16)])
    assert_pixels_equal(read_image(encode_tiff(samples, extrasamples=["unassalpha"])), COLOR)


def test_read_image_keeps_a_dark_widened_8_bit_image_dark():
    assert_pixels_equal(read_image(encode_png(GREY.astype(np.uint16) // 8 * 257)), GREY // 8)


@pytest.mark.parametrize("scale, dtype", [(1, "u1"), (257, "u2"), (16, "u2"), (1 / 255, "f4")])
def test_read_image_inverts_a_white_is_zero_tiff(scale, dtype):
    samples = ((255.0 - GREY) * scale).astype(dtype)
    assert_pixels_equal(read_image(encode_tiff(samples, photometric="miniswhite")), GREY)


@pytest.mark.parametrize("expected", [GREY, np.dstack([GREY, COLOR[..., 1:]])], ids=["grey", "rgb"])
@pytest.mark.parametrize(
    "dtype, scale, offset",
    [
        ("f2", 1 / 255, 0),
        ("f4", 1 / 255, 0),
        ("f8", 1 / 255, 0),
        ("f4", 1, 0),
        ("f4", 2 / 255, -1),
        ("i1", 1, -128),
        ("i2", 257, -32768),
        ("i2", 16, -1024),
        ("i2", 16, 0),
        ("i4", 1000, -5),
        ("u4", 0x01010101, 0),
    ],
)
def test_read_image_scales_signed_and_float_tiffs(expected, dtype, scale, offset):
    samples = (expected.astype(float) * scale + offset).astype(dtype)
    assert_pixels_equal(read_image(encode_tiff(samples, compression="zlib")), expected)


@pytest.mark.parametrize("missing", [np.nan, -9999])
def test_read_image_leaves_missing_values_out_of_the_range(missing):
    samples, expected = GREY / np.float32(255), GREY.copy()
    samples[5], expected[5] = missing, 0
    content = encode_tiff(samples, extratags=[(42113, "s", 0, str(missing))])
    assert_pixels_equal(read_image(content), expected)


@pytest.mark.parametrize("dtype, scale", [("f4", 1 / 255), ("u2", 16)])
def test_read_image_rotates_a_deep_color_tiff(dtype, scale):
    samples = (np.rot90(COLOR).astype(float) * scale).astype(dtype)
    assert_pixels_equal(read_image(encode_tiff(samples, extratags=[(274, "H", 1, 6)])), COLOR)


def test_read_image_rejects_a_multispectral_tiff():
    samples = np.zeros((8, 8, 5), np.float32)
    with pytest.raises(UserError, match="5 channels"):
        read_image(encode_tiff(samples, photometric="minisblack", planarconfig="contig"))


def test_read_image_rotates_a_heic_photo_once(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = pillow_heif.from_bytes("RGB", COLOR.shape[:2], np.rot90(COLOR).tobytes())
    stored.save(tmp_path / "a.HEIC", quality=-1, chroma=444, exif=exif.tobytes())
    (path,) = find_images(tmp_path)
    assert np.abs(np.asarray(read_image(path), int) - COLOR).mean() < 2


def test_importing_images_imports_no_optional_decoder():
    code = (
        "import sys, ocd.data.images; sys.exit(bool({'pillow_heif', 'tifffile'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_read_image_takes_the_first_frame_of_an_mpo(tmp_path):
    make_image(0).save(tmp_path / "a.mpo", save_all=True, append_images=[make_image(1)], quality=95)
    (path,) = find_images(tmp_path)
    assert np.abs(np.asarray(read_image(path), int) - COLOR).mean() < 5


@pytest.mark.parametrize("suffix", ["gif", "tif", "webp", "png"])
def test_read_image_reports_the_frame_count(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    make_image(0).save(path, save_all=True, append_images=[make_image(1), make_image(2)])
    with pytest.raises(UserError, match=f"a.{suffix}: it has 3 frames"):
        read_image(path)


def test_read_image_reports_the_frame_count_of_a_float64_stack():
    with pytest.raises(UserError, match="it has 5 frames"):
        read_image(encode_tiff(np.zeros((5, 8, 8)), photometric="minisblack"))


@pytest.mark.parametrize("subfile_type", [0, 1])
@pytest.mark.parametrize("thumbnail_index", [0, 1])
def test_read_image_ignores_a_tiffs_thumbnail(subfile_type, thumbnail_index):
    pages = [(COLOR, 0)]
    pages.insert(thumbnail_index, (COLOR[::4, ::4], subfile_type))
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        for samples, page_type in pages:
            writer.write(samples, subfiletype=page_type)
    assert_pixels_equal(read_image(buffer.getvalue()), COLOR)


def test_read_image_ignores_a_tiffs_transparency_mask():
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        writer.write(COLOR)
        writer.write(GREY >= 0, subfiletype=4, photometric="mask")
    assert_pixels_equal(read_image(buffer.getvalue()), COLOR)


@given(st.sampled_from(["heic", "tiff"]), st.floats(0, 0.9))
def test_read_image_names_a_truncated_heic_or_float_tiff(kind, fraction):
    if kind == "heic":
        pillow_heif.from_pillow(make_image(0, 16, 16)).save(buffer := io.BytesIO())
    content = buffer.getvalue() if kind == "heic" else encode_tiff(COLOR / 255, compression="zlib")
    with pytest.raises(UserError, match="Cannot read photo"):
        read_image(content[: int(fraction * len(content))], "photo")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_decoded_images_carry_no_metadata(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x013B] = "private name"
    make_image(0).save(path := tmp_path / f"a.{suffix}", exif=exif, comment="private note")
    with Image.open(path) as opened:
        for image in (read_image(path), to_image(opened)):
            assert image.info == {} and not image.getexif()
        assert opened.getexif()[0x013B] == "private name"


def test_decoded_images_keep_an_rgb_color_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    make_image(0).save(buffer := io.BytesIO(), "JPEG", icc_profile=profile, comment="private note")
    assert read_image(buffer.getvalue()).info == {"icc_profile": profile}


def test_to_image_scales_a_float_pil_image():
    assert_pixels_equal(to_image(Image.fromarray(GREY / np.float32(255))), GREY)


def test_to_image_names_a_truncated_pil_image(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(COLOR)[:500])
    with Image.open(tmp_path / "a.png") as image, pytest.raises(UserError, match="a.png.*trunc"):
        to_image(image)


def test_to_image_names_a_closed_pil_image(tmp_path):
    make_image(0).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(UserError, match="a.png"):
        to_image(image)


@pytest.mark.parametrize(
    "source",
    [None, b"\x89PNG", [[1], [1, 2]], np.full((2, 2), "a"), Image.new("RGB", (0, 3))]
    + [np.full((2, 2), np.nan), Image.new("F", (2, 2), np.nan), np.zeros((2, 2), complex)],
)
def test_to_image_rejects_what_is_no_image(source):
    with pytest.raises(UserError):
        to_image(source)
