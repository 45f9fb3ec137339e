"""Reads TFRecord files without TensorFlow, and checks every record's checksums.

A record is its length (8 bytes), that length's checksum (4), the data, and its checksum (4).
"""

import struct
from pathlib import Path
from typing import IO, Any

import google_crc32c
from tensorflow_datasets.proto import tf_example_pb2

from ocd.errors import UserError


def read_record_offsets(path: Path) -> list[int]:
    offsets = []
    offset = 0
    size = path.stat().st_size
    with path.open("rb") as file:
        while offset < size:
            offsets.append(file.seek(offset))
            offset += 16 + _read_length(file, path)
    if offset > size:
        raise _make_corrupt_record_error(path)
    return offsets


def read_features(path: Path, offset: int) -> Any:
    """Returns the feature map of the `tf.train.Example` at `offset`."""
    with path.open("rb") as file:
        file.seek(offset)
        data = _read_checked(file, _read_length(file, path), path)
    return tf_example_pb2.Example.FromString(data).features.feature


def _read_length(file: IO[bytes], path: Path) -> int:
    return int.from_bytes(_read_checked(file, 8, path), "little")


def _read_checked(file: IO[bytes], size: int, path: Path) -> bytes:
    crc = google_crc32c.value(data := file.read(size))
    if file.read(4) != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
        raise _make_corrupt_record_error(path)
    return data


def _make_corrupt_record_error(path: Path) -> UserError:
    return UserError(f"{path} has a record that is truncated or corrupt. Download it again.")
