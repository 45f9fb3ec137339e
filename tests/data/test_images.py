import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import make_image

from ocd import UserError
from ocd.data import decoding
from ocd.data.images import encode_png, find_images, read_image, read_mask, to_image
from ocd.data.transforms import View, apply_view
from ocd.masks import resize
from ocd.visualization.overlays import render_palette_image

CLEAN = make_image(0)
GREY = CLEAN.convert("L")
T = Image.Transpose
# How a camera stores an upright image under each EXIF orientation.
STORED = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE}
STORED |= {6: T.ROTATE_90, 7: T.TRANSVERSE, 8: T.ROTATE_270}


def compute_difference(image, expected):
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, int) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", STORED)
def test_read_image_applies_exif_orientation(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    CLEAN.transpose(STORED[orientation]).save(tmp_path / f"a.{suffix}", exif=exif)
    assert compute_difference(to_image(read_image(tmp_path / f"a.{suffix}")), CLEAN) < 7


def test_read_image_rotates_once_despite_malformed_tag(tmp_path):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_unit_as_text = struct.pack("<HHI4s", 0x0128, 2, 4, b"dpi")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_unit_as_text + bytes(4)
    CLEAN.transpose(STORED[6]).save(tmp_path / "a.jpg", exif=exif)
    assert compute_difference(to_image(read_image(tmp_path / "a.jpg")), CLEAN) < 7


SIXTEEN_BIT = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
FORMS = {
    "grey.png": (GREY, GREY, 0),
    "grey-alpha.png": (GREY.convert("LA"), GREY, 0),
    "rgba.png": (CLEAN.convert("RGBA"), CLEAN, 0),
    "palette.png": (CLEAN.quantize(), CLEAN, 6),
    "palette.gif": (CLEAN.quantize(), CLEAN, 6),
    "cmyk.jpg": (CLEAN.convert("CMYK"), CLEAN, 5),
    "cmyk.tiff": (CLEAN.convert("CMYK"), CLEAN, 0),
    "16-bit.png": (SIXTEEN_BIT, GREY, 0),
    "16-bit.tiff": (SIXTEEN_BIT, GREY, 0),
    "16-bit.pgm": (SIXTEEN_BIT, GREY, 0),
    "lossy.webp": (CLEAN, CLEAN, 6),
    "Café au lait.PNG": (CLEAN, CLEAN, 0),
}


@pytest.mark.parametrize("name", FORMS)
def test_read_image_matches_reference_in_each_format(tmp_path, name):
    stored, expected, tolerance = FORMS[name]
    stored.save(tmp_path / name)
    assert find_images(tmp_path) == [tmp_path / name]
    assert compute_difference(read_image(tmp_path / name), expected) <= tolerance


def test_read_image_composites_transparency_on_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 200, 9, 0)).save(tmp_path / "alpha.png")
    Image.new("P", (2, 2)).save(tmp_path / "palette.png", transparency=0)
    for path in find_images(tmp_path):
        assert np.all(np.asarray(read_image(path)) == 255)


@given(st.sampled_from(["jpg", "png", "webp"]), st.floats(0, 0.8))
def test_read_image_error_names_truncated_file(tmp_path_factory, suffix, fraction):
    path = tmp_path_factory.mktemp("cut") / f"cut.{suffix}"
    CLEAN.save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=f"cut.{suffix}"):
        read_image(path)


def test_read_image_rejects_image_above_pixel_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 2399)
    CLEAN.save(tmp_path / "big.png")
    with pytest.raises(UserError, match="big.png.*2,399 pixels"):
        read_image(tmp_path / "big.png")


def test_find_images_returns_each_image_once(tmp_path):
    ignored_names = [
        ".DS_Store",
        "._a.jpg",
        "Thumbs.db",
        "a.jpg.xmp",
        "__MACOSX/a.jpg",
        ".git/a.png",
    ]
    for name in ["in/a.jpg", "in/b/c.JPEG", "elsewhere/d.png", *(f"in/{s}" for s in ignored_names)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/b/up").symlink_to(tmp_path / "in")
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    found = [str(path.relative_to(tmp_path / "in")) for path in find_images(tmp_path / "in")]
    assert found == ["a.jpg", "b/c.JPEG", "link/d.png"]


def test_to_image_converts_arrays_by_dtype():
    pixels = np.asarray(CLEAN)
    for array in (pixels, pixels / 255, pixels.astype(np.uint16) * 257):
        assert compute_difference(to_image(array), CLEAN) == 0
    assert compute_difference(to_image(np.asarray(GREY)[..., None]), GREY) == 0
    with pytest.raises(UserError, match=r"floats in \[0, 1\]"):
        to_image(pixels / 127.5 - 1)
    with pytest.raises(UserError, match="channels last"):
        to_image(pixels.transpose(2, 0, 1))


def test_read_mask_preserves_labels(tmp_path):
    labels = np.array([[0, 3], [255, 7]], np.uint8)
    render_palette_image(labels).save(tmp_path / "palette.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "palette.png"), labels)
    assert read_mask(encode_png(np.array([[300]], np.uint16))) == 300
    CLEAN.save(tmp_path / "colour.png")
    with pytest.raises(UserError, match="colour.png is a colour image"):
        read_mask(tmp_path / "colour.png")


@given(st.integers(8, 200), st.integers(8, 200), st.booleans())
def test_apply_view_matches_resize_then_center_crop(width, height, flip):
    image, factor = make_image(1, width, height), 32 / min(width, height)
    resized_width, resized_height = round(width * factor), round(height * factor)
    resized = np.asarray(
        image.resize((resized_width, resized_height), Image.Resampling.BILINEAR), int
    )
    expected = resized[(resized_height - 32) // 2 :, (resized_width - 32) // 2 :][:32, :32]
    view = apply_view(image, 32, View(flip=flip))
    assert np.abs(view[:, :: -1 if flip else 1] - expected).max() <= 1


@given(st.tuples(st.integers(1, 9), st.integers(1, 9)), st.integers(1, 700), st.integers(1, 700))
def test_upsample_masks_matches_pytorch(grid, height, width):
    soft = np.random.default_rng(0).random((2, 3, *grid), np.float32)
    expected = torch.nn.functional.interpolate(torch.tensor(soft), (height, width), mode="bilinear")
    actual = resize.upsample_masks(soft, (height, width))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_array_equal(
        resize.compute_labels(soft, (height, width)), actual.argmax(axis=1)
    )
