"""The append-only record of the files that ocd wrote under one output directory.

Each line holds three hashes: of the file's relative name, of its source and of its content. A
manifest therefore contains no path. Lines are order-independent, so a reader takes the union of all
hosts' files. A lost or corrupt line can cause a refusal, but never a replacement.
"""

import re
import sys
import threading
from pathlib import Path

from ocd.outputs.naming import fold_name
from ocd.storage import append_bytes, hash_json, list_directory

MANIFEST_NAME = ".ocd-manifest"
RECORD_PATTERN = re.compile(r"(\w{16}) (\w{16}) (\w{16})$", re.MULTILINE)


class Manifest:
    """Reads the manifest of `directory` once, and appends to it. It is thread-safe."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._records: dict[str, set[tuple[str, str]]] = {}
        for file_name in list_directory(directory):
            if file_name.startswith(MANIFEST_NAME):
                text = (directory / file_name).read_bytes().decode("ascii", errors="replace")
                for name_hash, source_hash, content_hash in RECORD_PATTERN.findall(text):
                    self._records.setdefault(name_hash, set()).add((source_hash, content_hash))

    def has_name(self, name: str) -> bool:
        """Returns whether ocd has written any file called `name`."""
        return _hash_name(name) in self._records

    def has_content(self, name: str, content_hash: str) -> bool:
        """Returns whether ocd has written `name` with `content_hash`, from any source."""
        return hash_json(content_hash) in {
            record[1] for record in self._records.get(_hash_name(name), ())
        }

    def has_record(self, name: str, source: str, content_hash: str) -> bool:
        """Returns whether ocd has written `name` from `source` with `content_hash`."""
        return (hash_json(source), hash_json(content_hash)) in self._records.get(
            _hash_name(name), ()
        )

    def add_record(self, name: str, source: str, content_hash: str) -> None:
        """Appends a record, unless the manifest already has it."""
        if self.has_record(name, source, content_hash):
            return
        name_hash, record = _hash_name(name), (hash_json(source), hash_json(content_hash))
        # Appending is not atomic across NFS clients, so each host has its own file.
        index = _get_process_index()
        path = self._directory / (MANIFEST_NAME + (f".{index}" if index else ""))
        with self._lock:
            append_bytes(path, (" ".join([name_hash, *record]) + "\n").encode())
            self._records.setdefault(name_hash, set()).add(record)


def _get_process_index() -> int:
    """A process that has not imported JAX, such as `ocd search`, is not part of a launch."""
    if "jax" not in sys.modules:
        return 0
    from ocd.runtime import distributed

    return distributed.get_process_index()


def _hash_name(name: str) -> str:
    return hash_json(fold_name(name))
