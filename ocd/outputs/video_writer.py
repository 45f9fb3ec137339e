"""Encodes an MP4 that browsers play, with no metadata of its source."""

from collections import deque
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc
from PIL import Image, ImageOps

TICKS_PER_SECOND = 90_000
BT709_MATRIX = 1  # in ITU-T H.273
# Without B-frames, packets are in the order of their frames.
ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23", "bf": "0", "threads": "2"}


class VideoWriter:
    """Writes H.264 at a variable frame rate. Images of another size than `size` are letterboxed."""

    def __init__(self, path: Path, size: tuple[int, int]) -> None:
        self._size = size
        self._container = av.open(
            str(path.absolute()), "w", "mp4", container_options={"movflags": "faststart"}
        )
        self._stream = self._container.add_stream("libx264", options=ENCODER_OPTIONS)
        codec = self._stream.cctx
        codec.width, codec.height = (length + length % 2 for length in size)  # yuv420p needs it
        codec.pix_fmt = "yuv420p"
        codec.time_base = self._stream.time_base = Fraction(1, TICKS_PER_SECOND)
        codec.colorspace, codec.color_range = BT709_MATRIX, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.IEC61966_2_1
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._previous_pts = -1
        self._pending_durations: deque[int] = deque()

    def write_frame(self, image: Image.Image, time: float, duration: float) -> None:
        """Appends an sRGB `image`. `time` and `duration` are in seconds."""
        pixels = np.asarray(image if image.size == self._size else ImageOps.pad(image, self._size))
        if any(padding := [length % 2 for length in pixels.shape[:2]]):
            pixels = np.pad(pixels, [(0, padding[0]), (0, padding[1]), (0, 0)], "edge")
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        frame.time_base = Fraction(1, TICKS_PER_SECOND)
        frame.pts = self._previous_pts = max(round(time * TICKS_PER_SECOND), self._previous_pts + 1)
        self._pending_durations.append(round(duration * TICKS_PER_SECOND))
        self._encode_frame(frame)

    def close(self) -> None:
        with self._container:
            self._encode_frame(None)

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        """None flushes the encoder."""
        for packet in self._stream.encode(frame):
            packet.duration = self._pending_durations.popleft()  # the muxer needs the last one's
            self._container.mux(packet)
