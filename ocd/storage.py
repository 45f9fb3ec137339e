"""Local and `gs://` bucket paths, and atomic file writes."""

import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ocd.errors import UserError

BUCKET_PREFIX = "gs://"
STALE_FILE_AGE_SECONDS = 3600


def is_bucket(path: Any) -> bool:
    return str(path).startswith(BUCKET_PREFIX)


def to_path(text: Any) -> Path:
    """Returns an absolute path. A bucket path has pathlib's methods, but is not `os.PathLike`."""
    if not is_bucket(text):
        return Path(text).expanduser().absolute()
    from upath import UPath  # gcsfs is slow to import

    path: Any = UPath(str(text).rstrip("/"), use_listings_cache=False)  # other hosts write too
    try:
        path.fs.ls(path.drive)
    except Exception as error:  # gcsfs raises aiohttp's and google-auth's errors, and its own
        raise UserError(
            f"Cannot open the bucket of {text} ({error!r:.200}). Check its name, and that this "
            "machine's Google credentials give access to it."
        ) from error
    return path


def normalize_path(path: Path) -> Path:
    """Returns the absolute form of a local `path`, without `~` and `..`.

    A symbolic link keeps its name unless `..` follows it, which means its target's parent.
    """
    normalized = Path()
    for part in path.expanduser().absolute().parts:
        if part != "..":
            normalized /= part
        else:
            normalized = (normalized.resolve() if normalized.is_symlink() else normalized).parent
    return normalized


def make_directory(directory: Path) -> None:
    if not is_bucket(directory):  # a bucket has no directories, only names with slashes
        directory.mkdir(parents=True, exist_ok=True)


def list_directory(directory: Path) -> set[str]:
    """Returns the entry names, or an empty set if `directory` does not exist.

    It avoids `is_dir`, which in a bucket returns False for a failed request.
    """
    try:
        if is_bucket(directory):
            return {Path(name).name for name in directory.fs.ls(str(directory)) if name[-1] != "/"}  # type: ignore[attr-defined]
        return set(os.listdir(directory))
    except FileNotFoundError:
        return set()


def read_range(path: Path, start: int, size: int) -> bytes:
    if is_bucket(path):  # one request, with no reading ahead
        return path.fs.cat_file(str(path), start, start + size)  # type: ignore[attr-defined]
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


def copy_file(source: Path, target: Path) -> None:
    """Copies `source` to `target`. An interrupted upload leaves `target` unchanged."""
    if is_bucket(target):
        target.fs.put_file(str(source), str(target))  # type: ignore[attr-defined]
    elif is_bucket(source):
        source.fs.get_file(str(source), str(target))  # type: ignore[attr-defined]
    else:
        shutil.copyfile(source, target)


def copy_directory(source: Path, target: Path, only: Container[str] | None = None) -> None:
    """Copies `source` recursively. If `only` is given, copies only those top-level entries."""
    for path in source.iterdir():
        if only is not None and path.name not in only:
            continue
        if path.is_dir():
            copy_directory(path, target / path.name)
        else:
            make_directory(target)
            copy_file(path, target / path.name)


def remove_directory(directory: Path) -> None:
    if not is_bucket(directory):
        shutil.rmtree(directory)
    elif directory.is_dir():
        for name in (fs := directory.fs).find(str(directory)):  # type: ignore[attr-defined]
            fs.rm_file(name)


@contextmanager
def open_atomic_write(path: Path, replace: bool = True) -> Iterator[Path]:
    """Yields a temporary local path, and publishes it as `path` if the block succeeds.

    Nothing is published if the block creates no file. Without `replace`, an existing `path` is
    kept, because another process may have it open.
    """
    with create_temporary_path(path) as temporary_path:
        yield temporary_path
        if temporary_path.exists() and (replace or not path.exists()):
            publish_file(temporary_path, path, replace=True)


@contextmanager
def create_temporary_path(path: Path) -> Iterator[Path]:
    """Yields an unused local path that `publish_file` can move to `path`, and then removes it."""
    make_directory(path.parent)
    directory = Path(tempfile.gettempdir()) if is_bucket(path) else path.parent
    temporary_path = directory / f".{uuid.uuid4().hex}.tmp"
    try:
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def publish_file(temporary_path: Path, path: Path, replace: bool) -> None:
    """Makes the content of `temporary_path` appear at `path` atomically.

    Without `replace`, raises `FileExistsError` if `path` exists.
    """
    if is_bucket(path):
        mode = "overwrite" if replace else "create"
        path.fs.put_file(str(temporary_path), str(path), mode=mode)  # type: ignore[attr-defined]
        return
    sync_to_disk(temporary_path)
    if not replace:
        try:
            os.link(temporary_path, path)
            return
        except OSError:  # FAT, exFAT and mounted buckets have no hard links
            if path_exists(path):
                raise FileExistsError(path) from None
    temporary_path.replace(path)


def path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, counts a dangling link, and raises if a bucket request fails."""
    return path.name in list_directory(path.parent) if is_bucket(path) else os.path.lexists(path)


def append_bytes(path: Path, content: bytes) -> None:
    """Appends to a file or creates it. A bucket object is immutable, so it is uploaded again."""
    if is_bucket(path):
        write_atomically(path, (path.read_bytes() if path_exists(path) else b"") + content)
    else:
        with path.open("ab") as file:
            file.write(content)


def write_atomically(path: Path, content: str | bytes) -> None:
    with open_atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def sync_to_disk(path: Path) -> None:
    """Calls fsync. Without it, a power failure after a rename can leave an empty file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_stale_temporary_files(directory: Path) -> None:
    """Removes the temporary files of killed writers. Recent ones may be in use by another host."""
    for temporary_path in directory.glob("." + "[0-9a-f]" * 32 + ".tmp"):
        with suppress(FileNotFoundError):
            if time.time() - temporary_path.stat().st_mtime > STALE_FILE_AGE_SECONDS:
                temporary_path.unlink()


def is_transient_error(error: BaseException | None) -> bool:
    """Returns whether the network or a server caused `error`, so that a retry may succeed."""
    if error is None:
        return False
    library = type(error).__module__.partition(".")[0]
    status = getattr(error, "code", None) or getattr(
        getattr(error, "response", 0), "status_code", 0
    )
    is_connection_error = isinstance(error, ConnectionError | TimeoutError) or library == "aiohttp"
    return (
        is_connection_error
        or status in (408, 429, 500, 502, 503, 504)
        or is_transient_error(error.__cause__)
    )


def get_cache_directory() -> Path:
    return to_path(os.environ.get("OCD_CACHE") or get_local_cache_directory())


def get_local_cache_directory() -> Path:
    """Returns a cache directory on the local disk, even if OCD_CACHE is a bucket."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ocd"
    configured = os.environ.get("OCD_CACHE")
    return to_path(configured if configured and not is_bucket(configured) else default)


def get_file_size(path: Path) -> int | None:
    """Returns the size of `path` in bytes, or None if it does not exist."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def list_file_sizes(directory: Any) -> dict[str, int]:
    """Returns the size in bytes of each file in `directory`, with one request for a bucket."""
    try:
        if is_bucket(directory):
            entries = directory.fs.ls(str(directory), detail=True)
            return {Path(e["name"]).name: e["size"] for e in entries if e["name"][-1] != "/"}
        sizes = {path.name: get_file_size(path) for path in directory.iterdir()}
    except FileNotFoundError:
        return {}
    return {name: size for name, size in sizes.items() if size is not None}


def hash_json(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def escape_path(path: str | os.PathLike[str]) -> str:
    r"""Returns valid UTF-8, in which any other byte of `path` is written as `\xe9`."""
    return os.fsencode(path).decode(errors="backslashreplace")
