"""Detects a video file that ends before its container says, which FFmpeg reports as a normal end.

A frame count is not compared: an edit list hides frames, and AVI counts dropped ones.
"""

import io
from typing import IO

import av
from av.container import InputContainer

DURATION_TOLERANCE_SECONDS = 1  # a last packet may have no duration
FORMATS_WITH_DURATION = ("matroska,webm", "flv", "asf", "mxf")  # in a header; others estimate it
EBML_MAGIC, MATROSKA_SEGMENT_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
TS_SYNC_BYTE = b"\x47"
TS_PACKET_SIZES = (188, 204)  # from the sync byte on; the second includes error correction


def is_truncated(
    file: IO[bytes], container: InputContainer, stream: av.VideoStream, end_time: float
) -> bool:
    """Call it after demuxing. `end_time` is the end of the last packet of any stream."""
    file_size = file.seek(0, io.SEEK_END)
    if container.format.name.startswith("mov"):
        return _has_partial_box(file, file_size)
    if container.format.name == "mpegts":
        return _has_partial_packet(file, file_size)
    if _read_declared_size(file) > file_size:
        return True
    return _get_declared_duration(container, stream) > end_time + DURATION_TOLERANCE_SECONDS


def _has_partial_box(file: IO[bytes], file_size: int) -> bool:
    """Returns whether an MP4 ends inside its data or index. Cameras append other bytes freely."""
    end, box_type = 0, b""
    while end + 8 <= file_size:
        file.seek(end)
        header = file.read(16)
        size, box_type = int.from_bytes(header[:4]), header[4:8]
        size = int.from_bytes(header[8:]) if size == 1 else size
        if size < 8:  # the box extends to the end of the file
            return False
        end += size
    is_fragment_index = box_type == b"moof"  # its data should follow
    return is_fragment_index or (box_type in (b"mdat", b"moov") and end > file_size)


def _has_partial_packet(file: IO[bytes], file_size: int) -> bool:
    """Returns whether an MPEG-TS file ends inside a packet."""
    file.seek(max(file_size - max(TS_PACKET_SIZES), 0))
    tail = file.read()
    return not any(tail[-size:].startswith(TS_SYNC_BYTE) for size in TS_PACKET_SIZES)


def _get_declared_duration(container: InputContainer, stream: av.VideoStream) -> float:
    if container.format.name == "avi":  # FFmpeg scales its duration by the file's size
        return stream.frames * float(stream.time_base)
    is_declared = container.duration_estimation_method == "stream"
    if is_declared and container.format.name in FORMATS_WITH_DURATION:
        return (container.duration or 0) / av.time_base
    return 0


def _read_declared_size(file: IO[bytes]) -> int:
    """Returns the minimum size of a Matroska or AVI file by its header, or 0 if it is unknown."""
    file.seek(0)
    header = file.read(256)
    if header.startswith(b"RIFF"):
        size = int.from_bytes(header[4:8], "little")
        return 0 if size == 2**32 - 1 else 8 + size
    prefix, found, segment = header.partition(MATROSKA_SEGMENT_ID)
    if not (header.startswith(EBML_MAGIC) and segment):
        return 0
    width = 9 - segment[0].bit_length()  # of a variable-length integer, in bytes
    unknown_size = 2 ** (7 * width) - 1  # as a live recording writes
    size = int.from_bytes(segment[:width]) & unknown_size
    return 0 if size == unknown_size else len(prefix + found) + width + size
