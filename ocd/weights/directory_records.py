"""Records in the local cache which directories hold an export's pretrained parts.

An export contains no absolute path, so these records let the exporting machine find a local base.
"""

import json
import logging
from pathlib import Path

from ocd.storage import get_local_cache_directory, hash_json, write_atomically

log = logging.getLogger(__name__)


def record_directory(source: str, sha256: str, directory: Path) -> None:
    """Records that `directory`, which an export names `source`, holds the part `sha256`."""
    path = _get_record_path(source, sha256)
    latest = str(directory.absolute())
    earlier = [name for name in _read_record(path) if name != latest]
    try:
        write_atomically(path, json.dumps([latest, *earlier]))
    except OSError as error:
        log.warning("Cannot record %s in the cache (%s), so give it as --base.", directory, error)


def find_recorded_directory(source: str, sha256: str) -> Path | None:
    """Returns the latest directory recorded for this part that still exists. It is not verified."""
    directories = map(Path, _read_record(_get_record_path(source, sha256)))
    return next((directory for directory in directories if directory.is_dir()), None)


def _read_record(path: Path) -> list[str]:
    """Returns the directories, latest first. A missing or corrupt record is a cache miss."""
    try:
        return [str(name) for name in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def _get_record_path(source: str, sha256: str) -> Path:
    return get_local_cache_directory() / "base_directories" / f"{hash_json(source, sha256)}.json"
