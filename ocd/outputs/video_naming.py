"""Gives each input video a unique output name."""

import os
from collections import Counter
from pathlib import Path

from ocd.data.videos import Video, find_videos
from ocd.errors import UserError
from ocd.outputs.naming import fold_name
from ocd.storage import normalize_path


def assign_video_names(inputs: list[Path]) -> dict[str, Video]:
    """Returns the videos in `inputs` by output name. Subdirectories are mirrored.

    Colliding names keep their suffix and their parent directories.
    """
    names: dict[Video, str] = {}
    for path in map(normalize_path, inputs):
        for video in find_videos(path):
            relative = video.path.relative_to(path.parent if video.path == path else path)
            name = relative if video.frame_paths else relative.with_suffix("")
            names.setdefault(video, name.as_posix())
            _check_unique({frame: frame.stem for frame in video.frame_paths})
    counts = Counter(map(fold_name, names.values()))
    if collisions := [video for video, name in names.items() if counts[fold_name(name)] > 1]:
        root = os.path.commonpath([video.path.parent for video in collisions])
        names |= {video: video.path.relative_to(root).as_posix() for video in collisions}
    _check_unique({video.path: name for video, name in names.items()})
    return {name: video for video, name in names.items()}


def _check_unique(names: dict[Path, str]) -> None:
    paths: dict[str, Path] = {}
    for path, name in names.items():
        if (other := paths.setdefault(fold_name(name), path)) != path:
            raise UserError(f"{other} and {path} would both be written as {name}. Rename one.")
