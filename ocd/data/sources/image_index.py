"""Resolves the image names in an annotation file or a split list to files."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

from ocd.errors import UserError


def get_relative_path(path: Path, directory: Path) -> PurePosixPath:
    """Returns a pure path, since a bucket's relative path supports few operations."""
    return PurePosixPath(path.relative_to(directory).as_posix())


def get_mask_path(image_path: Path, image_directory: Path, mask_directory: Path) -> Path:
    return mask_directory / str(get_relative_path(image_path, image_directory).with_suffix(".png"))


def read_lines(path: Path) -> list[str]:
    """Returns the non-empty lines of a split list, which is UTF-8, or UTF-16 with a BOM."""
    content = path.read_bytes()
    lines = content.decode(json.detect_encoding(content), "replace").splitlines()
    if not (lines := [line.strip() for line in lines if line.strip()]):
        raise UserError(f"{path} lists no images. Download or export it again.")
    return lines


def match_names(
    names: Sequence[str], directory: Path, paths: Sequence[Path], suffix: str = ""
) -> dict[str, Path]:
    """Returns the file among `paths`, which are under `directory`, for each name that has one.

    A name may have backslashes, and leading directories from the machine that exported it. With a
    `suffix`, the names have none, and a file with that suffix is preferred to others of its stem.
    """
    index: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: path.suffix == suffix):
        relative = get_relative_path(path, directory)
        index[_normalize_name((relative.with_suffix("") if suffix else relative).as_posix())] = path
    keys = {name: next(filter(index.__contains__, _list_tails(name)), None) for name in names}
    return {name: index[key] for name, key in keys.items() if key}


def resolve_names(
    names: Sequence[str], directory: Path, paths: Sequence[Path], source: Path, suffix: str = ""
) -> list[Path]:
    """As `match_names`, but raises UserError unless each name in `source` has a file of its own."""
    found = match_names(names, directory, paths, suffix)
    if missing := [name for name in names if name not in found]:
        raise UserError(
            f"{directory} lacks {len(missing)} of the {len(names)} images that {source.name} "
            f"lists, such as {missing[0]}{suffix}. Complete the download, or export the images too."
        )
    name_by_path: dict[Path, str] = {}
    for name, path in found.items():
        if (other := name_by_path.setdefault(path, name)) != name:
            raise UserError(
                f"{source} lists both {other} and {name}, but {directory} has only {path.name} "
                "for them. Complete the download, or remove one."
            )
    return [found[name] for name in names]


def _list_tails(name: str) -> Iterator[str]:
    """Yields `name` without its first 0, 1, 2, ... path components."""
    parts = PureWindowsPath(_normalize_name(name)).parts
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed
