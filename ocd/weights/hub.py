"""Finds a pretrained model's files, in a local directory or on the Hugging Face hub."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ocd.errors import UserError
from ocd.weights.directory_records import find_recorded_directory
from ocd.weights.hub_client import FP16_VARIANT, HubError, HubRepository, get_snapshot_directory

REDACTED_PREFIXES = ("./", "~/")  # of the name that an export gives a local directory

log = logging.getLogger(__name__)


class MissingFilesError(UserError):
    """A file is not in the directory, or could not be fetched from the hub."""


@dataclass(frozen=True)
class Origin:
    source: str  # a hub id or a directory
    revision: str | None  # the hub's commit
    sha256: str  # of the files, so that any copy of them is recognised
    files: Sequence[str] = ()  # the variants that were found, which a run pins

    @property
    def weights(self) -> str:
        return next(name for name in self.files if name.endswith(".safetensors"))


@dataclass(frozen=True)
class File:
    name: str
    fallbacks: Sequence[str] = ()  # variants of it, such as the fp16 variant
    optional: bool = False

    @property
    def names(self) -> list[str]:
        return [self.name, *self.fallbacks]


@dataclass(frozen=True)
class FoundFiles:
    directory: Path
    names: list[str]  # the name under which each file was found
    revision: str | None  # the hub's commit


def locate_files(
    source: str, files: Sequence[File], flags: str, pinned: Origin | None = None
) -> tuple[Path, Origin]:
    """Returns the directory and the origin of `files`. Cached hub files work offline.

    With `pinned`, raises `UserError` if the checksum differs. `flags` names the options that set
    `source`, for error messages.
    """
    if pinned and pinned.files:
        files = [File(name) for name in pinned.files]
    found = find_files(source, files, flags, pinned)
    for name in found.names:
        if FP16_VARIANT in name and name not in (file.name for file in files):
            log.warning("Using %s of %s, as no float32 variant of it was found.", name, source)

    sha256 = _compute_digest(found.directory, found.names)
    if pinned and pinned.sha256 != sha256:
        location = source if found.revision else found.directory
        raise UserError(
            f"The weights in {location} are not those that this run was trained with. Use a copy "
            f"of the original {_join_required_names(files)} from {pinned.source}."
        )
    origin = pinned or Origin(source, found.revision, sha256)
    return found.directory, replace(origin, files=found.names)


def find_files(
    source: str, files: Sequence[File], flags: str, pinned: Origin | None = None
) -> FoundFiles:
    """Finds `files` like `locate_files`, but computes no checksum. Raises `MissingFilesError`.

    If `source` is that of `pinned`, the pinned commit or the recorded directory is used.
    """
    remedy = f"a directory that holds {_join_required_names(files)}, as {flags}"
    if pinned and pinned.source != source:
        pinned = None
    directory = Path(source).expanduser()
    if pinned and source.startswith(REDACTED_PREFIXES) and not directory.is_dir():
        directory = find_recorded_directory(source, pinned.sha256) or directory
    if directory.is_dir():
        return FoundFiles(directory, _find_in_directory(directory, files, remedy), None)
    try:
        repository = HubRepository(source, pinned.revision if pinned else None)
        directory, names = _find_on_hub(repository, files)
    except HubError as error:
        raise MissingFilesError(
            f"'{source}' is not a directory, and could not be fetched from the Hugging Face hub "
            f"({error}). Check the name and the connection, or give {remedy}."
        ) from error
    return FoundFiles(directory, names, directory.name)


def _join_required_names(files: Sequence[File]) -> str:
    return ", ".join(file.name for file in files if not file.optional)


def _find_on_hub(repository: HubRepository, files: Sequence[File]) -> tuple[Path, list[str]]:
    """Returns the snapshot directory, and the name under which each file was found."""
    paths = []
    for file in files:
        if path := repository.find_file(*file.names):
            paths.append(path)
        elif not file.optional:
            raise HubError(f"no {file.name} there or in the cache")
    directory = get_snapshot_directory(paths[0])
    return directory, [path.relative_to(directory).as_posix() for path in paths]


def _find_in_directory(directory: Path, files: Sequence[File], remedy: str) -> list[str]:
    """Returns the name under which each file was found."""
    found = []
    for file in files:
        if name := next((name for name in file.names if (directory / name).is_file()), None):
            found.append(name)
        elif not file.optional:
            raise MissingFilesError(f"{directory} lacks {file.name}. Give {remedy}.")
    return found


def _compute_digest(directory: Path, names: list[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        with (directory / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
