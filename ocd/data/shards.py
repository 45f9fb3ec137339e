"""Writes and verifies the ArrayRecord shards of a built split.

Each shard has a JSON manifest with its size in bytes and its records' image hashes. A shard that
does not match its manifest is written again.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from array_record.python.array_record_module import ArrayRecordWriter

from ocd import storage
from ocd.data.dataset import Example
from ocd.data.image_hash import IMAGE_HASH, hash_image
from ocd.data.images import read_image
from ocd.data.memory_budget import reserve_memory
from ocd.errors import UserError
from ocd.storage import get_file_size


@dataclass(frozen=True)
class Manifest:
    byte_count: int
    image_hashes: list[int]  # empty for generated data


@dataclass(frozen=True)
class ShardWriter:
    """Runs in a worker process."""

    make_example: Callable[[Any], Example]
    serialize_example: Callable[[Example], bytes]
    hashes_images: bool

    def write_shard(self, path: Path, items: Sequence[Any]) -> tuple[int, list[str]]:
        """Writes `path` unless it is intact. Returns the item count and each item's error."""
        errors: list[str] = []
        if read_manifest(path):
            return len(items), errors
        image_hashes = []
        with storage.open_atomic_write(path, replace=False) as temporary_path:
            writer = ArrayRecordWriter(str(temporary_path), "group_size:1,uncompressed")
            for item in items:
                try:
                    with reserve_memory():  # until the decoded image is released
                        example = self.make_example(item)
                        if self.hashes_images:
                            image_hashes.append(_pop_image_hash(example))
                    writer.write(self.serialize_example(example))
                except UserError as error:
                    errors.append(str(error))
            writer.close()
            if errors:
                temporary_path.unlink()
                return len(items), errors
            manifest = Manifest(temporary_path.stat().st_size, image_hashes)
            storage.write_atomically(_get_manifest_path(path), json.dumps(asdict(manifest)))
            if get_file_size(path) not in (None, manifest.byte_count):
                path.unlink(missing_ok=True)
        return len(items), errors


def read_manifest(shard_path: Path) -> Manifest | None:
    """Returns None if the shard or its manifest is missing or truncated."""
    try:
        manifest = Manifest(**json.loads(_get_manifest_path(shard_path).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return manifest if get_file_size(shard_path) == manifest.byte_count else None


def _pop_image_hash(example: Example) -> int:
    if IMAGE_HASH in example:
        return example.pop(IMAGE_HASH)
    return hash_image(read_image(example["image"]))


def _get_manifest_path(shard_path: Path) -> Path:
    shard_index = shard_path.name.split("-")[-3]  # of <stem>-<index>-of-<count>
    return shard_path.with_name(f"manifest-{shard_index}.json")
