"""File sizes and modification times. In a bucket, one request lists a directory."""

import errno
from functools import cache
from pathlib import Path
from stat import S_ISDIR
from typing import Any, NamedTuple

from ocd.storage import is_bucket


class Stat(NamedTuple):
    is_directory: bool
    size: int
    modified: int | str


def get_file_stat(path: Path) -> Stat | None:
    if is_bucket(path):
        return _list_bucket_directory(path.parent).get(path.name)
    try:
        file_stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return None  # like a broken symlink, a loop leads to no file
    return Stat(S_ISDIR(file_stat.st_mode), file_stat.st_size, file_stat.st_mtime_ns)


def is_file(path: Path) -> bool:
    return (file_stat := get_file_stat(path)) is not None and not file_stat.is_directory


def is_directory(path: Path) -> bool:
    return (file_stat := get_file_stat(path)) is not None and file_stat.is_directory


def clear_listing_cache() -> None:
    _list_bucket_directory.cache_clear()


@cache
def _list_bucket_directory(directory: Any) -> dict[str, Stat]:
    try:
        entries = directory.fs.ls(directory.path, detail=True)
    except FileNotFoundError:
        return {}
    return {
        Path(e["name"]).name: Stat(e["type"] == "directory", e["size"], e.get("generation", 0))
        for e in entries
    }
