"""Decodes a video once, and keeps a bounded sample of its frames in the local cache."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ocd.data.file_stats import get_file_stat
from ocd.data.image_hash import hash_image
from ocd.data.images import encode_png
from ocd.data.sources.folder import downscale_image
from ocd.data.videos import Video, decode_frames
from ocd.storage import get_file_size, hash_json

# They are in the fingerprint, so a stored run with videos resumes only with these values.
SAMPLE_INTERVAL_SECONDS = 0.5
MAX_SAMPLE_COUNT = 1000
INDEX_FILE = "samples.json"


class Sample(NamedTuple):
    frame_index: int
    time: float  # in seconds after the first frame
    image_hash: int  # of the frame before it is downscaled
    byte_count: int

    @property
    def file_name(self) -> str:
        return f"{self.frame_index:05}.png"


def sample_video(path: Path, min_size: int, cache_directory: Path) -> tuple[Path, list[Sample]]:
    """Returns the samples, and the directory of their PNGs, whose short side is `min_size` at most.

    Raises:
        UserError: If any part of the video is unreadable.
    """
    settings = min_size, SAMPLE_INTERVAL_SECONDS, MAX_SAMPLE_COUNT
    directory = cache_directory / "frames" / hash_json(str(path), get_file_stat(path), settings)
    if samples := _read_index(directory):
        return directory, samples
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        (staging_directory := Path(temporary_directory, "frames")).mkdir()
        samples = _write_samples(path, min_size, staging_directory)
        (staging_directory / INDEX_FILE).write_text(json.dumps(samples))
        if directory.exists() and not _read_index(directory):
            shutil.rmtree(directory, ignore_errors=True)
        try:
            os.rename(staging_directory, directory)
        except OSError:
            if not _read_index(directory):  # else another process has written the same files
                raise
    return directory, samples


def _read_index(directory: Path) -> list[Sample]:
    """Returns no samples if a file is missing or truncated."""
    with suppress(FileNotFoundError, ValueError):
        samples = [Sample(*fields) for fields in json.loads((directory / INDEX_FILE).read_bytes())]
        if all(get_file_size(directory / s.file_name) == s.byte_count for s in samples):
            return samples
    return []


def _write_samples(path: Path, min_size: int, directory: Path) -> list[Sample]:
    """Writes the first frame of each interval.

    The interval doubles whenever there are too many samples, as not every file declares its length.
    """
    interval, start_time = SAMPLE_INTERVAL_SECONDS, None
    samples: dict[int, Sample] = {}  # by the index of their interval
    for frame in decode_frames(Video(path)):
        assert frame.time is not None
        start_time = frame.time if start_time is None else start_time
        time = round(frame.time - start_time, 6)
        if (key := int(time / interval)) in samples:
            continue
        image = frame.load_image()
        content = encode_png(np.asarray(downscale_image(image, min_size)))
        samples[key] = Sample(frame.index, time, hash_image(image), len(content))
        (directory / samples[key].file_name).write_bytes(content)
        while len(samples) > MAX_SAMPLE_COUNT:
            interval *= 2
            previous_samples, samples = samples, {}
            for key, sample in previous_samples.items():
                if samples.setdefault(key // 2, sample) != sample:
                    (directory / sample.file_name).unlink()
    return list(samples.values())
