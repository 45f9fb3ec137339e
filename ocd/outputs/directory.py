"""The output layer. Every command writes its results through an `OutputDirectory`."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from itertools import batched
from pathlib import Path

from ocd import storage
from ocd.data.images import OUTPUT_MARKER
from ocd.data.prefetch import map_with_prefetch
from ocd.errors import UserError
from ocd.outputs.hashing import hash_file
from ocd.outputs.manifest import Manifest

# What an output is computed from: an input file, or a hash of the content of all its inputs.
Source = Path | str

CHECK_THREAD_COUNT = 4
CHECK_BATCH_SIZE = 64
REMEDY = "Give another --out, or add --overwrite to replace it."


class OutputConflictError(UserError):
    """Writing an output would replace a file that must be kept."""


class OutputDirectory:
    """Writes files atomically, and never replaces a file that the user could lose.

    An existing file is replaced only if the same `command` wrote it from the same source and its
    content is unchanged, or if `overwrite` is set. An input is never replaced.

    Args:
        path: A local or bucket directory, which need not exist. Hosts may share it.
        command: The name of the command that writes.
        overwrite: Whether to replace any file that is not an input.
        inputs: Input files to protect, besides those that are given as sources.

    Example:
        outputs = OutputDirectory(output_directory, "segment", overwrite)
        outputs.reserve_names({"masks/a.png": Path("a.jpg")}, subdirectories=["masks"])
        outputs.write_file("masks/a.png", png_bytes)  # from any thread
    """

    def __init__(
        self, path: Path, command: str, overwrite: bool = False, inputs: Iterable[Path] = ()
    ) -> None:
        check_output_directory(path)
        self.path = path
        self._command = command
        self._overwrite = overwrite
        self._inputs = set(inputs)
        self._sources: dict[str, Source] = {}
        self._manifest = Manifest(path)
        self._hash_input = cache(hash_file)

    def reserve_names(
        self, sources: Mapping[str, Source], subdirectories: Collection[str] = ()
    ) -> None:
        """Declares and checks outputs. Call it before the work that computes them.

        Args:
            sources: The source of each output, by its name relative to the directory. An input
                file is read here only if its output exists.
            subdirectories: Local subdirectories that hold outputs alone. They get a marker file,
                with which image discovery skips them.

        Raises:
            OutputConflictError: If an output may not be written. Nothing has been changed.
        """
        self._sources |= sources
        self._inputs |= {source for source in sources.values() if isinstance(source, Path)}
        vars(self).pop("_input_ids", None)
        for name in subdirectories:
            self._check_subdirectory(self.path / name)

        def find_conflicts(names: Iterable[str]) -> list[str]:
            return [conflict for name in names if (conflict := self._find_conflict(name))]

        batches = map_with_prefetch(
            find_conflicts, batched(sources, CHECK_BATCH_SIZE), CHECK_THREAD_COUNT
        )
        if conflicts := [conflict for batch in batches for conflict in batch]:
            count = f" {len(conflicts) - 1} more file(s) conflict." if len(conflicts) > 1 else ""
            raise OutputConflictError(conflicts[0] + count)

        for name in subdirectories:
            storage.write_atomically(self.path / name / OUTPUT_MARKER, b"")
        if not storage.is_bucket(self.path):
            for parent in {os.path.dirname(name) for name in sources}:
                storage.remove_stale_temporary_files(self.path / parent)

    def write_file(self, name: str, content: bytes) -> None:
        """Writes the reserved output `name`."""
        with self.stage_file(name) as temporary_path:
            temporary_path.write_bytes(content)

    @contextmanager
    def stage_file(self, name: str) -> Iterator[Path]:
        """Yields a local path to write, which becomes the reserved output `name` on success."""
        path = self.path / name
        with storage.create_temporary_path(path) as temporary_path:
            yield temporary_path
            content_hash = hash_file(temporary_path)
            # The file may have been edited or created since `reserve_names`.
            exists = storage.path_exists(path)
            if exists and (conflict := self._find_conflict(name, content_hash)):
                raise OutputConflictError(conflict)
            # The record comes first, so that a kill never leaves an output without one.
            self._manifest.add_record(name, self._identify_source(name), content_hash)
            try:
                storage.publish_file(temporary_path, path, replace=exists)
            except FileExistsError:  # another process created it after the check
                if conflict := self._find_conflict(name, content_hash):
                    raise OutputConflictError(conflict) from None
                storage.publish_file(temporary_path, path, replace=True)

    def is_current(self, name: str) -> bool:
        """Returns whether the reserved output `name` was written from its source, and unchanged."""
        path = self.path / name
        return path.is_file() and self._manifest.has_record(
            name, self._identify_source(name), hash_file(path)
        )

    def _find_conflict(self, name: str, new_content_hash: str | None = None) -> str | None:
        """Returns why `name` may not be written with `new_content_hash`, or None."""
        path, source = self.path / name, self._sources[name]
        if not storage.path_exists(path):
            return None
        if path.is_dir():
            return f"The output {path} is a directory. Give another --out."
        if _get_file_id(path) in self._input_ids:
            return f"--out would replace the input {path}. Give another --out."
        if self._overwrite:
            return None
        if path.is_symlink():
            return f"{path} is a symbolic link that ocd did not write. {REMEDY}"
        if (content_hash := hash_file(path)) == new_content_hash:
            return None
        if not self._manifest.has_name(name):
            return f"{path} exists, and ocd has no record of writing it. {REMEDY}"
        if not self._manifest.has_content(name, content_hash):
            return f"{path} was modified after ocd wrote it. {REMEDY}"
        if isinstance(source, Path) and not os.access(source, os.R_OK):
            return None  # the command reports the unreadable input, and writes nothing for it
        if self._manifest.has_record(name, self._identify_source(name), content_hash):
            return None
        subject = source if isinstance(source, Path) else f"ocd {self._command}"
        return f"{subject} would replace the output of another input or command, {path}. {REMEDY}"

    def _identify_source(self, name: str) -> str:
        source = self._sources[name]
        return f"{self._command}:{self._hash_input(source) if isinstance(source, Path) else source}"

    @cached_property
    def _input_ids(self) -> set[tuple[int, int] | None]:
        return set(map(_get_file_id, self._inputs)) - {None}

    def _check_subdirectory(self, directory: Path) -> None:
        """Refuses to mark a directory whose files the marker would hide from image discovery."""
        resolved = directory.resolve()
        parents = {path.parent for path in self._inputs}
        if any(parent.resolve().is_relative_to(resolved) for parent in parents):
            raise OutputConflictError(f"{directory} holds input images. Give another --out.")
        has_files = any(not name.startswith(".") for name in storage.list_directory(directory))
        if has_files and not self._overwrite and not (directory / OUTPUT_MARKER).exists():
            raise OutputConflictError(
                f"{directory} holds files that ocd did not write. Give another --out, or add "
                "--overwrite to write into it."
            )


def check_output_directory(path: Path) -> None:
    """Raises `UserError` if a file is in the way of creating the directory `path`."""
    for candidate in [path] if storage.is_bucket(path) else [path, *path.parents]:
        if candidate.is_file():
            raise UserError(f"{candidate} is a file, expected a directory. Give another --out.")


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Returns the device and inode, which all links to a local file share."""
    with suppress(OSError):
        if not storage.is_bucket(path):
            status = path.stat()
            return status.st_dev, status.st_ino
    return None
