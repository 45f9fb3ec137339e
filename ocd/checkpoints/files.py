"""One checkpoint on the local disk: an Orbax directory for each item, and their checksums."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import google_crc32c
import jax
import numpy as np
import orbax.checkpoint as ocp

from ocd import storage
from ocd.checkpoints.orbax_logging import filter_orbax_logs
from ocd.runtime import distributed

CHECKSUMS = "checksums.json"
ORIGIN = "origin/metadata"


def write_checkpoint(directory: Path, arrays: dict[str, Any], origin: dict[str, Any]) -> None:
    for item, tree in arrays.items():
        with _open_checkpointer() as checkpointer:
            checkpointer.save(directory / item, args=ocp.args.PyTreeSave(tree))
    storage.write_atomically(directory / ORIGIN, json.dumps(origin))
    files = [path for path in directory.rglob("*") if path.is_file()]
    for path in files:
        storage.sync_to_disk(path)
    checksums = {path.relative_to(directory).as_posix(): compute_checksum(path) for path in files}
    storage.write_atomically(directory / CHECKSUMS, json.dumps(checksums, indent=1))


def _read_stored_checksums(directory: Path, items: tuple[str, ...]) -> dict[str, int] | None:
    """Returns the checksums of the files of `items`, or None if there is no checksums file."""
    try:
        stored_checksums = json.loads((directory / CHECKSUMS).read_bytes())
    except FileNotFoundError:
        return None
    return {name: crc for name, crc in stored_checksums.items() if name.partition("/")[0] in items}


def read_checksums(directory: Path, items: tuple[str, ...]) -> dict[str, int]:
    """Returns the checksum of each file of `items`: as listed, or computed if there is no list."""
    if (stored_checksums := _read_stored_checksums(directory, items)) is not None:
        return stored_checksums

    def raise_error(error: OSError) -> None:
        raise error

    return {
        (parent / name).relative_to(directory).as_posix(): compute_checksum(parent / name)
        for item in storage.list_directory(directory) & set(items)
        for parent, _, names in (directory / item).walk(on_error=raise_error)
        for name in names
    }


def verify_checkpoint(directory: Path, items: tuple[str, ...]) -> None:
    """Raises any error that reading `items` would. Orbax alone misses some flipped bits."""
    read_origin(directory)
    if (stored_checksums := _read_stored_checksums(directory, items)) is None:
        read_checksums(directory, items)  # raises OSError, which Orbax would report as ValueError
        for item in {"trainable", *storage.list_directory(directory)} & set(items) - {"origin"}:
            read_item(directory, item, read_shapes(directory, item))
    for name, crc in (stored_checksums or {}).items():
        if compute_checksum(directory / name) != crc:
            raise ValueError(f"{name} has changed since it was written")


def read_origin(directory: Path) -> dict[str, Any]:
    return dict(json.loads((directory / ORIGIN).read_bytes()))


def read_item(directory: Path, item: str, abstract_tree: Any) -> Any:
    """Restores `item` as NumPy arrays, from any devices. `abstract_tree` may be a subtree."""
    restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), abstract_tree)
    arguments = ocp.args.PyTreeRestore(
        abstract_tree, restore_args=restore_args, partial_restore=True
    )
    with _open_checkpointer() as checkpointer:
        return checkpointer.restore(directory / item, args=arguments)


def read_shapes(directory: Path, item: str) -> Any:
    with _open_checkpointer() as checkpointer:
        tree = checkpointer.metadata(directory / item).item_metadata.tree
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


@contextmanager
def _open_checkpointer() -> Iterator[ocp.Checkpointer]:
    """Yields a single-process checkpointer, so that no host waits for another's disk."""
    options = ocp.options.MultiprocessingOptions(
        distributed.get_process_index(), {distributed.get_process_index()}
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    with (
        filter_orbax_logs(),
        ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer,
    ):
        yield checkpointer


def compute_checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            crc = google_crc32c.extend(crc, chunk)
    return crc
