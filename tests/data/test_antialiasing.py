import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from ocd import UserError
from ocd.data.images import encode_png, read_mask
from ocd.visualization.overlays import render_palette_image


def render_discs(values, scale=1):
    image = Image.new("L", (48 * len(values) * scale, 48 * scale))
    for index, value in enumerate(values):
        ImageDraw.Draw(image).circle(((48 * index + 24) * scale, 24 * scale), 16 * scale, value)
    return image


def write_and_read(directory, image):
    image.save(directory / "mask.png")
    return read_mask(directory / "mask.png")


BLENDERS = {
    "2x": lambda values: render_discs(values, 2).reduce(2),
    "8x": lambda values: render_discs(values, 8).reduce(8),
    "lanczos": lambda values: render_discs(values, 4).resize(render_discs(values).size, 1),
    "blur": lambda values: render_discs(values).filter(ImageFilter.GaussianBlur(1)),
    "palette": lambda values: render_discs(values, 8).reduce(8).remap_palette(range(255, -1, -1)),
}


@pytest.mark.parametrize("blender", BLENDERS)
def test_read_mask_thresholds_an_antialiased_binary_mask(tmp_path, blender):
    mask, expected = write_and_read(tmp_path, BLENDERS[blender]([255])), render_discs([255])
    assert np.unique(mask).tolist() == [0, 255]
    assert np.mean(mask == np.asarray(expected)) > 0.97


@pytest.mark.parametrize("blender", BLENDERS)
def test_read_mask_names_antialiasing_among_several_objects(tmp_path, blender):
    with pytest.raises(UserError, match="mask.png: it is antialiased"):
        write_and_read(tmp_path, BLENDERS[blender]([80, 160, 240]))


@given(st.integers(0, 10_000), st.integers(1, 400), st.integers(1, 30), st.booleans())
def test_read_mask_keeps_a_label_mask_with_many_thin_objects(
    tmp_path_factory, seed, count, max_size, shuffled
):
    rng, expected = np.random.default_rng(seed), np.zeros((64, 64), np.uint16)
    for number in rng.permutation(count) * 7 + 1 if shuffled else range(1, count + 1):
        (y, x), (height, width) = rng.integers(64, size=2), rng.integers(1, max_size + 1, 2)
        expected[y : y + height, x : x + width] = number
    mask = write_and_read(tmp_path_factory.mktemp("mask"), Image.fromarray(expected))
    np.testing.assert_array_equal(mask, expected)


def test_read_mask_keeps_single_pixel_objects_beside_a_white_one(tmp_path):
    expected = np.array(render_discs([255, 0]))
    expected[10:20, 60:80] = np.arange(1, 201).reshape(10, 20)
    np.testing.assert_array_equal(write_and_read(tmp_path, Image.fromarray(expected)), expected)


def test_read_mask_never_changes_the_masks_that_ocd_stores(tmp_path):
    expected = np.asarray(BLENDERS["8x"]([255]))
    np.testing.assert_array_equal(read_mask(encode_png(expected)), expected)
    np.testing.assert_array_equal(
        write_and_read(tmp_path, render_palette_image(expected)), expected
    )


@pytest.mark.parametrize("resampling", [Image.Resampling.BOX, Image.Resampling.BILINEAR])
@pytest.mark.parametrize("width", [2, 3])
def test_read_mask_names_antialiasing_of_a_thin_line(tmp_path, width, resampling):
    image = Image.new("L", (512, 512))
    ImageDraw.Draw(image).line([(20, 40), (300, 210), (490, 470)], 255, 8 * width)
    with pytest.raises(UserError, match="mask.png: it is antialiased"):
        write_and_read(tmp_path, image.resize((64, 64), resampling))


def test_read_mask_keeps_crossing_thin_lines(tmp_path):
    image, rng = Image.new("L", (64, 64)), np.random.default_rng(0)
    for value in range(5, 255, 10):
        ImageDraw.Draw(image).line(rng.integers(64, size=4).tolist(), value)
    np.testing.assert_array_equal(write_and_read(tmp_path, image), image)
