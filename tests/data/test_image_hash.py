import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from ocd.data.image_hash import hash_image
from ocd.data.images import read_image

SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 40), st.just(3))


@given(arrays(np.uint8, SHAPES), st.integers(1, 8))
def test_hash_image_ignores_the_exif_orientation(pixels, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", exif=exif)
    assert hash_image(read_image(file.getvalue())) == hash_image(Image.fromarray(pixels))


@given(arrays(np.uint8, SHAPES), st.integers(0))
def test_hash_image_changes_with_one_value(pixels, position):
    edited = pixels.copy()
    edited.flat[position % pixels.size] ^= 1
    assert hash_image(Image.fromarray(edited)) != hash_image(Image.fromarray(pixels))


def test_hash_image_distinguishes_positions_of_one_object():
    images = np.zeros((5, 32, 32, 3), np.uint8)
    for offset, image in enumerate(images):
        image[3:6, 3 + offset : 6 + offset] = 255
    assert len({hash_image(Image.fromarray(image)) for image in images}) == 5


def test_hash_image_matches_the_hashes_in_stored_runs():
    pixels = np.arange(20 * 30 * 3).reshape(20, 30, 3) * 7 % 251
    assert hash_image(Image.fromarray(pixels.astype(np.uint8))) == 8434106862969046483
