"""Converts a decoded video frame to the RGB image that a player shows."""

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation
from PIL import Image

from ocd.data.decoding import check_pixel_count
from ocd.data.images import to_display_rgb
from ocd.data.video_hdr import HLG, PQ, build_tone_mapping

UNSPECIFIED_MATRIX = 2  # in ITU-T H.273
MAX_SD_WIDTH, MAX_SD_HEIGHT = 1279, 576  # players assume BT.709 above these, and else BT.601
INTERPOLATION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
TRANSPOSITIONS = {  # by (a, b, c, d), where a display matrix maps (x, y) to (ax + cy, bx + dy)
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


def get_transposition(stream: av.VideoStream) -> Image.Transpose | None:
    """Returns the rotation and flip in the stream's display matrix, to the nearest 90 degrees."""
    if not (matrix := stream.cctx.coded_side_data.get("display_matrix")):
        return None
    linear = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(float)
    is_upright = abs(linear[0]) >= abs(linear[1])
    a, b, c, d = map(int, np.sign(linear) * ([1, 0, 0, 1] if is_upright else [0, 1, 1, 0]))
    return TRANSPOSITIONS.get((a, b, c, d))


def convert_frame(
    frame: av.VideoFrame, pixel_aspect_ratio: float, transposition: Image.Transpose | None
) -> Image.Image:
    """Returns `frame` as upright 8-bit RGB with square pixels, on white where transparent."""
    width = max(round(frame.width * pixel_aspect_ratio), 1)
    check_pixel_count(width * frame.height)
    is_hd = frame.width > MAX_SD_WIDTH or frame.height > MAX_SD_HEIGHT
    assumes_bt709 = is_hd and frame.colorspace == UNSPECIFIED_MATRIX
    has_alpha = any(component.is_alpha for component in frame.format.components)
    converted = frame.reformat(
        width=width,
        format="rgba" if has_alpha else "rgb24",
        src_colorspace=Colorspace.ITU709 if assumes_bt709 else None,
        interpolation=INTERPOLATION,
        threads=1,
    )
    image = Image.fromarray(converted.to_ndarray())
    if frame.color_trc in (HLG, PQ):
        image = image.filter(build_tone_mapping(frame.color_trc))
    return to_display_rgb(image if transposition is None else image.transpose(transposition))
