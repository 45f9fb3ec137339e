"""Gives each input image a unique output name."""

import os
import unicodedata
from collections import Counter
from pathlib import Path

from ocd.data.images import find_input_paths
from ocd.errors import UserError
from ocd.storage import normalize_path


def assign_output_names(inputs: list[Path]) -> dict[Path, str]:
    """Returns each image's output name, without a suffix. Subdirectories are mirrored.

    `inputs` are images and directories. Colliding names keep their suffix, then their parent
    directories, and finally get a number.
    """
    relative_paths: dict[Path, Path] = {}
    for input_path in map(normalize_path, inputs):
        if not input_path.exists():
            raise UserError(f"{input_path} does not exist. Check the path.")
        root, images = (
            (input_path, find_input_paths(input_path))
            if input_path.is_dir()
            else (input_path.parent, [input_path])
        )
        for image in images:
            relative_paths.setdefault(image, image.relative_to(root))

    names = {image: path.with_suffix("").as_posix() for image, path in relative_paths.items()}
    names |= {image: relative_paths[image].as_posix() for image in _find_collisions(names)}
    if collisions := _find_collisions(names):
        common_directory = os.path.commonpath([image.parent for image in collisions])
        names |= {image: image.relative_to(common_directory).as_posix() for image in collisions}
    while collisions := _find_collisions(names):
        names |= {image: f"{names[image]}-{n}" for n, image in enumerate(collisions, start=1)}
    return names


def _find_collisions(names: dict[Path, str]) -> list[Path]:
    counts = Counter(map(fold_name, names.values()))
    return [image for image, name in names.items() if counts[fold_name(name)] > 1]


def fold_name(name: str) -> str:
    """Normalizes case and Unicode composition, which many file systems ignore."""
    return unicodedata.normalize("NFC", name).casefold()
