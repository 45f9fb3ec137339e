"""The cut-outs of `ocd detect`: crops/<image>/<index>.png, for any number of objects per image.

Each image's directory has its own manifest, so that memory does not grow with the number of crops.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ocd.outputs.directory import OutputDirectory
from ocd.outputs.hashing import hash_file
from ocd.outputs.manifest import MANIFEST_NAME, Manifest
from ocd.outputs.naming import fold_name
from ocd.storage import list_directory

CROPS_NAME = "crops"
CROP_FILE_NAME = re.compile(r"(0|[1-9][0-9]*)\.png")

log = logging.getLogger(__name__)


class CropDirectory:
    """`names` maps each input image to its output name."""

    def __init__(self, output_directory: Path, names: Mapping[Path, str], overwrite: bool) -> None:
        self._path = output_directory / CROPS_NAME
        self._names = names
        self._overwrite = overwrite
        self._crop_counts: dict[str, int] = {}

    def check_conflicts(self) -> None:
        """Raises `OutputConflictError` if an existing crop of an input may not be replaced."""
        for image_path, name in self._names.items():
            if file_names := _list_crops(self._path / name):
                self._reserve_crops(image_path, file_names)

    def write_crops(self, image_path: Path, contents: Iterable[bytes]) -> list[str]:
        """Writes one image's crops, and returns their paths relative to the output directory."""
        name = self._names[image_path]
        files = {f"{index}.png": content for index, content in enumerate(contents)}
        outputs = self._reserve_crops(image_path, files)
        for file_name, content in files.items():
            outputs.write_file(file_name, content)
        self._crop_counts[fold_name(name)] = len(files)
        return [f"{CROPS_NAME}/{name}/{file_name}" for file_name in files]

    def remove_stale_crops(self) -> None:
        """Removes the crops of earlier runs that this run did not write, except edited ones."""
        removed_count = 0
        for directory, _, entries in self._path.walk(top_down=False):
            if MANIFEST_NAME not in entries:
                continue
            name = fold_name(directory.relative_to(self._path).as_posix())
            count, manifest = self._crop_counts.get(name, 0), Manifest(directory)
            for path in (directory / file_name for file_name in _list_crops(directory)):
                if int(path.stem) < count or not manifest.has_name(path.name):
                    continue
                if manifest.has_content(path.name, hash_file(path)):
                    path.unlink()
                    removed_count += 1
                else:
                    log.warning(
                        "Warning: %s is of an earlier run. It was edited, so it stays.", path
                    )
            if list_directory(directory) == {MANIFEST_NAME}:
                (directory / MANIFEST_NAME).unlink()
                directory.rmdir()
        if removed_count:
            log.info("Removed %d crops of an earlier run from %s", removed_count, self._path)

    def _reserve_crops(self, image_path: Path, file_names: Iterable[str]) -> OutputDirectory:
        outputs = OutputDirectory(self._path / self._names[image_path], "detect", self._overwrite)
        outputs.reserve_names(dict.fromkeys(file_names, image_path))
        return outputs


def _list_crops(directory: Path) -> list[str]:
    return sorted(filter(CROP_FILE_NAME.fullmatch, list_directory(directory)))
