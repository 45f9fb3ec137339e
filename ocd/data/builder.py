"""Writes one split of a dataset as TFDS ArrayRecord shards, and reads it back.

TFDS's own `download_and_prepare` is serial, discards an interrupted build, and needs TensorFlow
once a split passes 1 GB. So we write the shards, and TFDS writes the metadata.

Files are written atomically and replaced only if corrupt, so builds need no lock.
"""

import json
import logging
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import tensorflow_datasets as tfds
from tqdm import tqdm

from ocd import storage
from ocd.data.dataset import Dataset, Example
from ocd.data.file_stats import Stat, get_file_stat, is_file
from ocd.data.prefetch import map_with_prefetch
from ocd.data.shards import ShardWriter, read_manifest
from ocd.errors import UserError
from ocd.runtime import distributed
from ocd.storage import get_local_cache_directory, hash_json, list_file_sizes

MAX_SHARDS = 256  # a reader keeps every shard open, and a process may have only 1,024 files
MISSING_STAT = Stat(False, 0, 0)  # a broken symlink, which the build reports
DATASET_INFO_FILE = "dataset_info.json"

IMAGE_FEATURES = {"name": tfds.features.Text(), "image": tfds.features.Image()}
INSTANCES = {"instances": tfds.features.Image(shape=(None, None, 1), dtype=np.uint16)}  # 0 is none

log = logging.getLogger(__name__)


def make_per_object_feature(*shape: int, dtype: type = np.float32) -> tfds.features.Tensor:
    """Returns a tensor feature with one value of `shape` for each instance id 1, 2, ..."""
    return tfds.features.Tensor(shape=(None, *shape), dtype=dtype)


MASK_FEATURES = INSTANCES | {"categories": make_per_object_feature(dtype=np.int32)}


@dataclass(frozen=True)
class Builder:
    """Specifies the records of one split. Constructing a builder reads no file contents."""

    name: str
    split: str
    features: dict[str, tfds.features.FeatureConnector]
    list_items: Callable[[], Sequence[Any]]  # one small picklable item per example
    make_example: Callable[[Any], Example]  # runs in a worker process, unless `is_imported`
    settings: dict[str, Any] = field(default_factory=dict)  # all else that the records depend on
    root: Path = Path()
    files: Sequence[Path] = ()
    optional_files: Sequence[Path] = ()  # a run resumes whether or not these are there
    shard_size: int = 128
    official_count: int | None = None  # the number of images in the published split
    properties: dict[str, str] = field(default_factory=dict)  # to probe, and each one's feature
    version: int = 1  # raise it when the records change, so that old builds are not served
    is_imported: bool = False  # a user's sequence, which another process may be unable to read

    @property
    def has_masks(self) -> bool:
        return "instances" in self.features

    @property
    def is_generated(self) -> bool:
        """Whether the splits come from disjoint seeds, so that no image hash is needed."""
        return not (self.files or self.is_imported)

    def compute_fingerprints(self) -> tuple[str, str]:
        """Returns a fingerprint that survives copying the files, and one that any edit changes."""
        stats = [get_file_stat(path) or MISSING_STAT for path in self.files]
        names = [path.relative_to(self.root).as_posix() for path in self.files]
        identity = hash_json(self.name, self.split, self.settings, names, [s.size for s in stats])
        modification_times: list[Any] = [s.modified for s in stats]
        modification_times += [(str(path), get_file_stat(path)) for path in self.optional_files]
        root = str(self.root.resolve()) if self.files else ""
        return identity, hash_json(self.version, identity, root, modification_times)


def require_files(items: Sequence[Sequence[Path]]) -> list[Path]:
    """Returns the files of all `items`. Raises UserError, before any read, if one is missing."""
    files = [path for item in items for path in item]
    if missing := [path for path in files if not is_file(path)]:
        raise UserError(
            f"{len(missing)} of the dataset's files are missing, such as {missing[0]}. Complete "
            "the download."
        )
    return files


def build_dataset(builder: Builder, cache_dir: Path) -> Dataset:
    """Opens the split, after building whatever part of it is not in `cache_dir` yet."""
    directory = (
        cache_dir
        / "datasets"
        / f"{builder.name}-{builder.split}-{builder.compute_fingerprints()[1]}"
    )
    local_directory = _download_split(directory)
    image_hashes = (
        _verify_split(builder, local_directory)
        if (directory / DATASET_INFO_FILE).exists()
        else None
    )
    if image_hashes is None:
        log.info("Building %s/%s in %s", builder.name, builder.split, directory)
        _write_split(builder, directory)
        if (image_hashes := _verify_split(builder, _download_split(directory))) is None:
            raise UserError(f"{directory} changed while it was built. Run the command again.")
    image_keys = [k for k, f in builder.features.items() if isinstance(f, tfds.features.Image)]
    source = tfds.builder_from_directory(local_directory)
    (split,) = source.info.splits
    records = source.as_data_source(
        split, decoders={k: tfds.decode.SkipDecoding() for k in image_keys}
    )
    if builder.official_count not in (None, len(records)):
        log.warning(
            "Warning: %s has %d %s images, where the official split has %d. Results will differ "
            "from the papers'.",
            *(builder.root, len(records), builder.split, builder.official_count),
        )
    return Dataset(directory, records, builder.has_masks, builder.properties, image_hashes)


def build_datasets(builders: dict[str, Builder], cache_dir: Path) -> dict[str, Dataset]:
    """Builds every split, and raises one UserError that lists the invalid images of all splits."""
    datasets = {}
    errors = []
    for split, builder in builders.items():
        try:
            datasets[split] = build_dataset(builder, cache_dir)
        except UserError as error:
            errors.append(str(error))
    if errors:
        raise UserError("\n".join(errors))
    return datasets


def _get_tfds_split(builder: Builder) -> str:
    return builder.split.replace("all", "whole")  # TFDS keeps that name for itself


def _list_shard_paths(builder: Builder, directory: Path, count: int) -> list[Path]:
    stem = f"{builder.name}-{_get_tfds_split(builder)}.array_record"
    return [directory / f"{stem}-{index:05}-of-{count:05}" for index in range(count)]


def _verify_split(builder: Builder, directory: Path) -> list[int] | None:
    """Returns the records' image hashes, or None if any file is missing or truncated."""
    try:
        json.loads((directory / "features.json").read_bytes())
        (split_info,) = json.loads((directory / DATASET_INFO_FILE).read_bytes())["splits"]
    except (FileNotFoundError, ValueError):
        return None
    image_hashes = []
    for path in _list_shard_paths(builder, directory, len(split_info["shardLengths"])):
        if (manifest := read_manifest(path)) is None:
            return None
        image_hashes += manifest.image_hashes
    return image_hashes


def _write_split(builder: Builder, directory: Path) -> None:
    items = builder.list_items()
    size = builder.shard_size * math.ceil(len(items) / builder.shard_size / MAX_SHARDS)
    paths = _list_shard_paths(builder, directory, math.ceil(len(items) / size))
    shards = [(path, items[index * size : (index + 1) * size]) for index, path in enumerate(paths)]
    split = _get_tfds_split(builder)
    features = tfds.features.FeaturesDict(builder.features)
    writer = ShardWriter(builder.make_example, features.serialize_example, not builder.is_generated)

    errors: dict[str, None] = {}  # the frames of a damaged video all give one message
    with tqdm(total=len(items), desc="dataset", unit="image", disable=None) as progress_bar:
        for item_count, shard_errors in _write_shards(
            distributed.rotate_to_process_slice(shards), writer, builder.is_imported
        ):
            progress_bar.update(item_count)
            errors |= dict.fromkeys(shard_errors)
    if errors:
        overflow_lines = [f"... and {len(errors) - 20} more"] if len(errors) > 20 else []
        heading = f"{len(errors)} problem(s) among the {len(items)} {builder.split} images:"
        raise UserError("\n  ".join([heading, *sorted(errors)[:20], *overflow_lines]))

    storage.remove_stale_temporary_files(directory)
    lengths = [len(part) for _, part in shards]
    info = tfds.core.SplitInfo(split, lengths, sum(path.stat().st_size for path, _ in shards))
    with tempfile.TemporaryDirectory() as temporary_directory:
        # TFDS parses the dataset's name from a shard's file name.
        Path(temporary_directory, shards[0][0].name).touch()
        tfds.folder_dataset.write_metadata(
            data_dir=temporary_directory, features=features, split_infos=[info], check_data=False
        )
        for path in sorted(
            Path(temporary_directory).glob("*.json"),
            key=lambda path: path.name == DATASET_INFO_FILE,
        ):
            storage.write_atomically(directory / path.name, path.read_bytes())


def _write_shards(
    shards: list[tuple[Path, Sequence[Any]]], writer: ShardWriter, in_process: bool
) -> Iterator[tuple[int, list[str]]]:
    worker_count = 1 if in_process else min(len(shards), joblib.cpu_count())
    pool = joblib.Parallel(
        worker_count, return_as="generator_unordered", batch_size=1, idle_worker_timeout=10
    )
    return pool(joblib.delayed(writer.write_shard)(path, items) for path, items in shards)


def _download_split(directory: Path) -> Path:
    """Returns a local copy of `directory`, since a bucket is too slow for random reads."""
    if not storage.is_bucket(directory):
        return directory
    local_directory = get_local_cache_directory() / "datasets" / directory.name
    remote_sizes, local_sizes = list_file_sizes(directory), list_file_sizes(local_directory)

    def download_file(name: str) -> None:
        with storage.open_atomic_write(
            local_directory / name, replace=name in local_sizes
        ) as temporary_path:
            storage.copy_file(directory / name, temporary_path)

    outdated = sorted(name for name, size in remote_sizes.items() if local_sizes.get(name) != size)
    if outdated and DATASET_INFO_FILE in remote_sizes:
        log.info("Copying %s to %s", directory, local_directory)
        list(map_with_prefetch(download_file, outdated, threads=8))
    return local_directory
