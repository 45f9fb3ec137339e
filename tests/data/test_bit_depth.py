"""12-bit data in containers that Pillow truncates or that hold a no-data value."""

import struct
import zlib

import cv2
import numpy as np
from PIL import Image

from ocd.data.images import read_image, to_image

EXPECTED = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
SAMPLES = EXPECTED.astype(np.uint16) << 4


def test_open_pil_image_keeps_12_bit_color(tmp_path):
    cv2.imwrite(tmp_path / "image.png", SAMPLES[..., ::-1])
    with Image.open(tmp_path / "image.png") as image:
        np.testing.assert_array_equal(to_image(image), EXPECTED)
        assert np.asarray(image).shape == EXPECTED.shape  # the caller can still load it


def test_read_image_keeps_12_bit_grey_with_alpha():
    def make_chunk(kind, content):
        checksum = zlib.crc32(kind + content)
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)

    rows = np.dstack([SAMPLES[..., 0], np.full((6, 8), 65535)]).astype(">u2")
    content = b"\x89PNG\r\n\x1a\n" + make_chunk(b"IHDR", struct.pack(">2I5B", 8, 6, 16, 4, 0, 0, 0))
    content += make_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    content += make_chunk(b"IEND", b"")
    np.testing.assert_array_equal(np.asarray(read_image(content))[..., 1], EXPECTED[..., 0])


def test_no_data_value_does_not_darken_12_bit_data():
    samples, expected = SAMPLES.copy(), EXPECTED.copy()
    samples[0], expected[0] = 65535, 255
    np.testing.assert_array_equal(to_image(samples), expected)
