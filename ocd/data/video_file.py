"""Decodes a video file with PyAV. Import it on use, as loading FFmpeg is slow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import av
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image

from ocd.data.decoding import DecodeError, check_pixel_count
from ocd.data.images import report_decode_errors
from ocd.data.video_display import convert_frame, get_transposition
from ocd.data.video_frame import DEFAULT_FRAME_DURATION, Frame, describe_damage
from ocd.data.video_truncation import is_truncated
from ocd.errors import UserError

REMEDY = "Convert it to MP4"
# Playlists and scripts, such as `hls` and `concat`, would make FFmpeg open the files that they
# name. The audio formats are here so that their files get the message for no video stream.
OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,dv,ivf,h264,hevc,"
    "yuv4mpegpipe,mp3,wav,flac,aac",
    "protocol_whitelist": "none",
}
STILL_IMAGE = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
DECODER_THREAD_COUNT = 4  # each holds frames of its own
# The other decoders, such as H.264's, conceal damage and flag the frame. With threads, they can
# return the frame before it is flagged.
THREADED_DECODERS = ("hevc", "vp9", "libdav1d")


def decode_video_file(path: Path) -> Iterator[Frame]:
    """Yields the readable frames, and then raises `UserError` if any are damaged or missing."""
    with (
        report_decode_errors(str(path), REMEDY),
        path.open("rb") as file,
        _open_container(file) as container,
    ):
        stream = _select_stream(container)
        decoder = _Decoder(path, container, stream)
        yield from decoder.decode_frames()
        is_cut = is_truncated(file, container, stream, decoder.end_time)
    if is_cut or decoder.is_damaged or not decoder.frame_count:
        cause = "it is truncated" if is_cut else "it is damaged or truncated"
        raise UserError(describe_damage(path, cause, decoder.frame_count))


@contextmanager
def _open_container(file: IO[bytes]) -> Iterator[InputContainer]:
    """FFmpeg gets a file object, so that it never parses a name such as `concat:a|b`."""
    is_mp4 = file.read(8)[4:] == b"ftyp"
    file.seek(0)
    # `ignidx` reads an MP4's fragments in turn. Otherwise a truncated one fails the whole file.
    options = OPEN_OPTIONS | ({"fflags": "+ignidx"} if is_mp4 else {})
    try:
        container = av.open(file, "r", container_options=options)
    except av.FFmpegError as error:
        if is_mp4:
            raise DecodeError(
                "its index (the moov box) is missing or damaged, as when a recording or a copy is "
                "cut off, so no frame can be located",
                "Copy or download it again",
            ) from error
        raise DecodeError("it is damaged, or not in a supported video format", REMEDY) from error
    with container:
        yield container


def _select_stream(container: InputContainer) -> av.VideoStream:
    streams = [s for s in container.streams.video if not s.disposition & STILL_IMAGE]
    if not streams:
        raise DecodeError("it has no video stream", "Give a video file")
    stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
    if stream.cctx is None:
        raise DecodeError("its video codec is not supported", REMEDY)
    check_pixel_count(stream.cctx.width * stream.cctx.height)
    return stream


class _Decoder:
    """Decodes the main video stream. Like a player, it continues after a damaged packet."""

    def __init__(self, path: Path, container: InputContainer, stream: av.VideoStream) -> None:
        self._path = path
        self._container = container
        self._stream = stream
        stream.cctx.thread_type = "AUTO" if stream.cctx.name in THREADED_DECODERS else "NONE"
        stream.cctx.thread_count = DECODER_THREAD_COUNT
        self._pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        self._transposition = get_transposition(stream)
        self.frame_count = 0
        self.is_damaged = False
        self.end_time = 0.0  # of the last packet of any stream, in seconds

    def decode_frames(self) -> Iterator[Frame]:
        time_base = float(self._stream.time_base)
        rate = self._stream.guessed_rate
        default_duration = 1 / float(rate) if rate else DEFAULT_FRAME_DURATION
        offset = -(self._container.start_time or 0) / av.time_base
        previous_time, next_time = -1.0, 0.0
        for index, decoded in enumerate(self._decode_packets()):
            time = next_time
            if (timestamp := decoded.best_effort_timestamp) is not None:
                if timestamp * time_base + offset < previous_time:  # joined recordings
                    offset = next_time - timestamp * time_base
                time = max(timestamp * time_base + offset, 0)
            duration = (decoded.duration or 0) * time_base or default_duration
            previous_time, next_time = time, time + duration
            if decoded.is_corrupt or decoded.decode_error_flags:
                self.is_damaged = True
            else:
                self.frame_count += 1
                yield Frame(index, round(time, 6), duration, partial(self._convert_frame, decoded))

    def _convert_frame(self, decoded: av.VideoFrame) -> Image.Image:
        with report_decode_errors(str(self._path), REMEDY):
            return convert_frame(decoded, self._pixel_aspect_ratio, self._transposition)

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        has_keyframe = False
        for packet in self._read_packets():
            has_keyframe |= packet is None or packet.is_keyframe
            try:
                yield from self._stream.cctx.decode(packet)
            except av.FFmpegError:
                self.is_damaged |= has_keyframe  # a capture may start between two keyframes

    def _read_packets(self) -> Iterator[Any]:
        """Yields the video stream's packets, and then None, which flushes the decoder."""
        is_partial = False
        try:
            for packet in self._container.demux():
                if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = (timestamp + (packet.duration or 0)) * float(packet.time_base)
                    self.end_time = max(self.end_time, end)
                if packet.stream_index == self._stream.index and packet.size:
                    is_partial = packet.is_corrupt
                    yield packet
        except av.FFmpegError:
            is_partial = True
        self.is_damaged |= is_partial
        yield None
