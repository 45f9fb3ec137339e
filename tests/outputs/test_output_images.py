"""`convert_to_srgb`, which lets an edited image drop its color profile."""

import numpy as np
import pytest
from PIL import Image, ImageCms
from support import make_image

from ocd.outputs.images import convert_to_srgb

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def test_convert_to_srgb_applies_the_profiles_primaries():
    swapped_profile = SRGB_PROFILE.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ")
    swapped_profile = swapped_profile.replace(b"????", b"bXYZ")
    converted = convert_to_srgb(Image.new("RGB", (1, 1), (200, 100, 30)), swapped_profile)
    np.testing.assert_allclose(converted.getpixel((0, 0)), (30, 100, 200), atol=1)


@pytest.mark.parametrize(
    "profile", [None, b"corrupt", SRGB_PROFILE], ids=["none", "corrupt", "srgb"]
)
def test_convert_to_srgb_keeps_pixels_that_are_shown_as_srgb(profile):
    np.testing.assert_array_equal(convert_to_srgb(make_image(0), profile), make_image(0))
