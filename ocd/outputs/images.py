"""Encodes output images, without the metadata of the images that they were made from."""

import io
from typing import Any

from PIL import Image, ImageCms


def serialize_image(image: Image.Image, suffix: str = ".png", **options: Any) -> bytes:
    """Returns the file content of `image` in the format of `suffix`, with no metadata.

    Pillow copies comments and color profiles from `image.info`, which derived images inherit.
    """
    if image.info:
        image = image.copy()
        image.info = {}
    buffer = io.BytesIO()
    image.save(buffer, Image.registered_extensions()[suffix.lower()], **options)
    return buffer.getvalue()


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Converts an RGB `image` from `icc_profile` to sRGB, which viewers assume without a profile.

    A profile that is corrupt or not for RGB is ignored, as it is by viewers.
    """
    if not icc_profile:
        return image
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(icc_profile), srgb) or image
    except ImageCms.PyCMSError:
        return image
