"""Encodes real video files for tests."""

from fractions import Fraction

import av
import numpy as np
from support import make_image


def make_frames(count, width=64, height=48, seed=0):
    return [np.asarray(make_image(1000 * seed + index, width, height)) for index in range(count)]


def make_flat_frame(values, pixel_format="yuv420p", size=(64, 48)):
    """Returns a frame with one value in each plane, so that no colour conversion is involved."""
    frame = av.VideoFrame(*size, pixel_format)
    for plane, value in zip(frame.planes, values, strict=True):
        np.frombuffer(plane, np.uint16 if "10" in pixel_format else np.uint8)[:] = value
    return frame


def write_video(
    path,
    frames,
    codec="libx264",
    timestamps=None,
    rate=10,
    flags=None,
    options=None,
    configure=None,
    audio_seconds=0,
    **codec_fields,
):
    """Encodes RGB arrays or `av.VideoFrame`s. `timestamps` are in units of 1 / `rate` seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = [av.VideoFrame.from_ndarray(f) if isinstance(f, np.ndarray) else f for f in frames]
    with av.open(str(path), "w", container_options=flags or {}) as container:
        stream = container.add_stream(codec, rate, options or {})
        size = {"width": frames[0].width, "height": frames[0].height}
        # With more threads, the encoded bytes would depend on the machine's core count.
        defaults = {"pix_fmt": "yuv420p", "thread_count": 1}
        for name, value in (size | defaults | codec_fields).items():
            setattr(stream.cctx, name, value)
        if configure:
            configure(stream)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for frame, timestamp in zip(frames, timestamps or range(len(frames)), strict=True):
            frame.pts, frame.time_base = timestamp, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            write_silence(container, audio, audio_seconds)
    return path


def write_silence(container, stream, seconds):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.int16), "s16", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    container.mux(stream.encode(silence) + stream.encode())


def truncate_file(path, fraction=0.7):
    size = int(path.stat().st_size * fraction) | 1  # an odd size never ends an MPEG-TS packet
    path.write_bytes(path.read_bytes()[:size])
    return path
