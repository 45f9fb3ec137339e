"""Reserves the outputs of `ocd track`, and removes the masks of an earlier run."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ocd.data.videos import Video
from ocd.outputs.directory import REMEDY, OutputConflictError, OutputDirectory
from ocd.outputs.hashing import hash_file
from ocd.outputs.manifest import Manifest
from ocd.outputs.track_table import read_video_names
from ocd.storage import escape_path, hash_json, list_directory

TABLE_NAME = "tracks.parquet"
# The table has this source whatever its videos are, so that videos can be added.
TABLE_SOURCE = "collection"
NUMBERED_MASK = re.compile(r"\d{5,}\.png")
RESERVATION_SIZE = 1024  # a file's frame count is unknown, so its masks are reserved in blocks


class TrackDirectory:
    """Reserves all outputs that can conflict on construction, which is before any work.

    A mask depends on the frames around it, so its source is the content of its whole video.
    """

    def __init__(self, path: Path, videos: dict[str, Video], overwrite: bool, stride: int) -> None:
        inputs = [file for video in videos.values() for file in video.files]
        self.outputs = OutputDirectory(path, "track", overwrite, inputs)
        self._videos, self._overwrite, self._stride = videos, overwrite, stride
        self._sources = {name: _hash_video(video) for name, video in videos.items()}
        manifest = Manifest(path)
        self._earlier_masks = {name: self._list_earlier_masks(name, manifest) for name in videos}
        self._reserved_blocks: set[tuple[str, int]] = set()

        sources = {TABLE_NAME: TABLE_SOURCE}
        self.outputs.reserve_names(sources)
        if not overwrite:
            _check_videos_are_kept(path / TABLE_NAME, videos)
        for name, video in videos.items():
            masks = self._get_mask_names(name, range(0, len(video.frame_paths), stride))
            outputs = [get_overlay_name(name), *masks, *self._earlier_masks[name]]
            sources |= dict.fromkeys(outputs, self._sources[name])
        self.outputs.reserve_names(sources, subdirectories=["masks", "overlays"])

    def reserve_mask(self, name: str, index: int) -> str:
        """Returns the output name of a frame's mask. Call it from one thread.

        A video's first call removes its earlier masks and overlay, and the earlier table. Their ids
        would not match the new masks, if this run were interrupted.
        """
        if name in self._earlier_masks:
            for output in [TABLE_NAME, get_overlay_name(name), *self._earlier_masks.pop(name)]:
                self._remove_output(output)
        block_size = RESERVATION_SIZE * self._stride
        start = index - index % block_size
        if not self._videos[name].frame_paths and (name, start) not in self._reserved_blocks:
            masks = self._get_mask_names(name, range(start, start + block_size, self._stride))
            self.outputs.reserve_names(dict.fromkeys(masks, self._sources[name]))
            self._reserved_blocks.add((name, start))
        return self._get_mask_names(name, [index])[0]

    def _remove_output(self, name: str) -> None:
        path = self.outputs.path / name
        if path.exists() and not (self._overwrite or self.outputs.is_current(name)):
            raise OutputConflictError(f"{path} was modified after ocd wrote it. {REMEDY}")
        path.unlink(missing_ok=True)

    def _get_mask_names(self, name: str, indices: Iterable[int]) -> list[str]:
        return [f"masks/{name}/{self._videos[name].get_frame_name(i)}.png" for i in indices]

    def _list_earlier_masks(self, name: str, manifest: Manifest) -> list[str]:
        """Returns the files in a video's mask directory that ocd wrote, or that are named so."""
        directory = self.outputs.path / "masks" / name
        if directory.is_file():
            raise OutputConflictError(f"{directory} is a file. Give another --out.")
        return [
            f"masks/{name}/{file_name}"
            for file_name in sorted(list_directory(directory))
            if NUMBERED_MASK.fullmatch(file_name) or manifest.has_name(f"masks/{name}/{file_name}")
        ]


def get_overlay_name(video_name: str) -> str:
    return f"overlays/{video_name}.mp4"


def _check_videos_are_kept(table_path: Path, names: Iterable[str]) -> None:
    """Raises `OutputConflictError` if an existing table has a video outside `names`."""
    stored_names = read_video_names(table_path) if table_path.exists() else set()
    if other_names := stored_names - set(map(escape_path, names)):
        raise OutputConflictError(
            f"{table_path} has the tracks of {len(other_names)} video(s) that are not among the "
            f"inputs, such as {min(other_names)}. {REMEDY}"
        )


def _hash_video(video: Video) -> str:
    """An unreadable file has no hash. It is reported when it is decoded."""
    files = [file for file in video.files if os.access(file, os.R_OK) and os.path.isfile(file)]
    return hash_json([hash_file(file) for file in files])
