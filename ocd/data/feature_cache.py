"""A frozen encoder's outputs for every view, written once as immutable shards."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from tqdm import tqdm

from ocd import storage
from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.data.views import Views
from ocd.errors import UserError
from ocd.runtime import distributed
from ocd.runtime.padding import take_padded_batch
from ocd.storage import get_file_size, hash_json, list_file_sizes

VERSION = 3  # raise it when the views or an encoder's arithmetic change
ENCODE_BATCH_SIZE = 8  # every view is encoded at this batch size, always with the same other views
VIEWS_PER_SHARD = 16 * ENCODE_BATCH_SIZE
NPY_HEADER_BYTES = 128  # NumPy pads a header to a multiple of 64, and these headers need 128
MIN_FREE_BYTES = 2e9  # left free on the disk, for checkpoints

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FrozenEncoder:
    name: str  # its outputs' key in a batch
    settings: dict[str, Any]  # all that its outputs depend on, besides the pixels
    shape: tuple[int, ...]  # of one view's output
    dtype: np.dtype
    encode: Callable[[UInt8[np.ndarray, "b s s 3"]], np.ndarray]
    device_count: int = 1  # `encode` takes ENCODE_BATCH_SIZE views per device

    @property
    def bytes_per_view(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class FeatureCache:
    views: Views
    encoder: FrozenEncoder

    @property
    def directory(self) -> Path:
        views, dataset = self.views, self.views.dataset.directory
        crops = views.crops, views.min_crop if views.crops > 1 else None
        key = hash_json(VERSION, views.size, crops, views.flip, self.encoder.settings)
        return dataset.parents[1] / "encoded" / f"{dataset.name}-{self.encoder.name}-{key}"

    def get_skip_reason(
        self, views_needed: float, limit_bytes: float, reserved_bytes: float = 0
    ) -> str | None:
        """Returns why the encoder should run in the training step instead, or None.

        `reserved_bytes` is the disk space that other caches will use.
        """
        if not self.views.crops:
            return "the crops are random"
        size = len(self.views) * self.encoder.bytes_per_view
        if size > limit_bytes:
            return f"its cache would take {size / 1e9:.3g} GB, which is over cache_limit_gb"
        missing_bytes = self.count_missing_bytes()
        if missing_bytes > views_needed * self.encoder.bytes_per_view:
            return "the run is shorter than one pass over the views"
        if missing_bytes and not storage.is_bucket(self.directory):
            free_bytes = shutil.disk_usage(self.directory.parents[1]).free - reserved_bytes
            if missing_bytes + MIN_FREE_BYTES > free_bytes:
                return f"the disk has no room for {missing_bytes / 1e9:.3g} GB more"
        return None

    def count_missing_bytes(self) -> int:
        return (
            sum(len(entries) for _, entries in self._list_missing_shards())
            * self.encoder.bytes_per_view
        )

    def fill_shards(self) -> "Shards":
        """Writes the missing or truncated shards. Several hosts may do so at once."""
        if missing := self._list_missing_shards():
            total = sum(len(entries) for _, entries in missing)
            log.info("Caching the %s of %d views in %s", self.encoder.name, total, self.directory)
            with tqdm(
                total=total, desc=self.encoder.name, unit="view", disable=None
            ) as progress_bar:
                for path, entries in distributed.rotate_to_process_slice(missing):
                    if get_file_size(path) != self._get_shard_size(entries):
                        self._write_shard(path, entries)
                    progress_bar.update(len(entries))
            storage.remove_stale_temporary_files(self.directory)
        return self.shards

    @property
    def shards(self) -> "Shards":
        return Shards(self.directory, self.encoder)

    def _list_missing_shards(self) -> list[tuple[Path, range]]:
        shards = self.shards
        entries = range(len(self.views))
        sizes = list_file_sizes(self.directory)
        paths = map(shards.get_path, range(math.ceil(len(entries) / VIEWS_PER_SHARD)))
        parts = (
            (p, entries[i * VIEWS_PER_SHARD : (i + 1) * VIEWS_PER_SHARD])
            for i, p in enumerate(paths)
        )
        return [(p, part) for p, part in parts if sizes.get(p.name) != self._get_shard_size(part)]

    def _get_shard_size(self, entries: range) -> int:
        return NPY_HEADER_BYTES + len(entries) * self.encoder.bytes_per_view

    def _write_shard(self, path: Path, entries: range) -> None:
        outputs = np.concatenate(list(encode_views(self.views, self.encoder, entries)))
        truncated = get_file_size(path) not in (None, self._get_shard_size(entries))
        with (
            storage.open_atomic_write(path, replace=truncated) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.save(file, np.ascontiguousarray(outputs))


@dataclass(frozen=True)
class Shards:
    directory: Path
    encoder: FrozenEncoder

    def get_path(self, index: int) -> Path:
        return self.directory / f"{index:06}.npy"

    def read_entry(self, entry: int) -> np.ndarray:
        """Opens the shard each time: a large cache has more than a process may keep open."""
        path = self.get_path(entry // VIEWS_PER_SHARD)
        size = self.encoder.bytes_per_view
        try:
            data = storage.read_range(path, NPY_HEADER_BYTES + entry % VIEWS_PER_SHARD * size, size)
        except FileNotFoundError:
            data = b""
        if len(data) < size:
            raise UserError(
                f"The cache shard {path} was deleted or truncated while in use. Run the same "
                "command again: it rebuilds the shard and resumes."
            )
        return np.frombuffer(data, self.encoder.dtype).reshape(self.encoder.shape)


def encode_views(views: Views, encoder: FrozenEncoder, entries: range) -> Iterator[np.ndarray]:
    """Yields the outputs by batch. The last batch is padded with its own views only."""

    def load_pixels(batch_entries: tuple[int, ...]) -> UInt8[np.ndarray, "b s s 3"]:
        return np.stack([views.load_pixels(entry) for entry in batch_entries])

    batch_size = ENCODE_BATCH_SIZE * encoder.device_count
    for pixels in map_with_prefetch(load_pixels, batched(entries, batch_size), THREAD_COUNT):
        yield encoder.encode(take_padded_batch(pixels, batch_size))[: len(pixels)]
