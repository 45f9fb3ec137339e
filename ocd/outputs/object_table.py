"""objects.parquet: one row for each detected object, and a record of the model that found them."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float

from ocd.errors import UserError, summarize_error
from ocd.storage import escape_path

TABLE_NAME = "objects.parquet"
METADATA_KEY = b"ocd"
FORMAT_VERSION = 1
ROW_GROUP_SIZE = 1024  # small, since reading one thumbnail reads those of its whole row group
SCHEMA = pa.schema(
    {
        "id": pa.int64(),  # of the annotation in annotations.json
        "image_id": pa.int64(),
        "file_name": pa.string(),
        "image_sha256": pa.string(),
        "bbox": pa.list_(pa.int32()),
        "area": pa.int64(),
        "score": pa.float64(),
        "segmentation": pa.struct({"size": pa.list_(pa.int32()), "counts": pa.string()}),
        "embedding": pa.list_(pa.float32()),
        "crop": pa.string(),  # the cut-out's path relative to the table, or null
        "thumbnail": pa.binary(),  # WebP
    }
)
Row = dict[str, Any]


@dataclass(frozen=True)
class ModelRecord:
    """What is needed to compute embeddings that are comparable with those of a table."""

    location: str  # as `make_portable_location` returns it
    backbone: str | None  # likewise, if it was given
    step: int | None  # None unless the model is a run directory
    precision: str
    fingerprint: str
    options: dict[str, Any]  # the keyword arguments of `Model.detect`


class ObjectTableWriter:
    """Buffers at most one row group."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer
        self._rows: list[Row] = []

    def add_rows(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._rows.append(
                row | {key: row[key] and escape_path(row[key]) for key in ("file_name", "crop")}
            )
            if len(self._rows) == ROW_GROUP_SIZE:
                self.flush()

    def flush(self) -> None:
        if self._rows:
            self._writer.write_table(pa.Table.from_pylist(self._rows, SCHEMA))
            self._rows = []


@contextmanager
def open_table_writer(path: Path, model: ModelRecord) -> Iterator[ObjectTableWriter]:
    """Yields a writer, and completes the file if the block succeeds."""
    metadata = {METADATA_KEY: json.dumps({"version": FORMAT_VERSION, "model": asdict(model)})}
    with (
        path.open("wb") as file,  # Arrow cannot open a path that is not valid UTF-8
        pq.ParquetWriter(
            file,
            SCHEMA.with_metadata(metadata),
            use_dictionary=["file_name", "image_sha256"],
            write_statistics=["id", "image_id", "area", "score"],
        ) as parquet_writer,
    ):
        yield (writer := ObjectTableWriter(parquet_writer))
        writer.flush()


class ObjectTable:
    """Reads the table in `directory` by column or by row. Raises `UserError` if it is invalid."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / TABLE_NAME
        if not self.path.is_file():
            raise UserError(f"{self.path} does not exist. Give the --out of `ocd detect`.")
        with self._report_read_errors():
            self._file = pq.ParquetFile(pa.OSFile(os.fsencode(self.path)))
            schema, metadata = self._file.schema_arrow, self._file.metadata
            if METADATA_KEY not in (schema.metadata or {}):
                raise ValueError("it has no record of its model")
            description = json.loads(schema.metadata[METADATA_KEY])
            if description["version"] != FORMAT_VERSION:
                raise UserError(f"A newer ocd wrote {self.path}. Upgrade ocd to open it.")
            if missing := set(SCHEMA.names) - set(schema.names):
                raise ValueError(f"it lacks the column {min(missing)}")
            self.model = ModelRecord(**description["model"])
        sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes])
        self.row_count: int = metadata.num_rows

    def iterate_column(self, name: str) -> Iterator[pa.Array]:
        """Yields the values of the column `name`, one row group at a time."""
        for group in range(self._file.num_row_groups):
            yield self._read_group(group, [name]).column(0).combine_chunks()

    def read_column(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array(list(self.iterate_column(name)), SCHEMA.field(name).type)

    def read_embeddings(self) -> Float[np.ndarray, "n d"]:
        """Fills one array, so that the peak memory is that of the result."""
        embeddings = np.empty((0, 0), np.float32)
        start = 0
        for chunk in filter(len, self.iterate_column("embedding")):
            with self._report_read_errors():
                values = chunk.flatten().to_numpy().reshape(len(chunk), -1)
                if not start:
                    embeddings = np.empty((self.row_count, values.shape[1]), np.float32)
                embeddings[start : start + len(values)] = values
            start += len(values)
        return embeddings

    def read_rows(self, indices: Sequence[int], columns: Sequence[str]) -> list[Row]:
        """Returns the `columns` of the rows at `indices`, and reads only their row groups."""
        indices_by_group = defaultdict(list)
        for index in indices:
            group = int(np.searchsorted(self._group_starts, index, "right")) - 1
            indices_by_group[group].append(index)
        rows: dict[int, Row] = {}
        for group, members in indices_by_group.items():
            offsets = np.array(members) - self._group_starts[group]
            table = self._read_group(group, columns).take(offsets)
            rows.update(zip(members, table.to_pylist(), strict=True))
        return [rows[index] for index in indices]

    def _read_group(self, group: int, columns: Sequence[str]) -> pa.Table:
        with self._report_read_errors():
            return self._file.read_row_group(group, list(columns), use_threads=False)

    @contextmanager
    def _report_read_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"Cannot read {self.path}: {summarize_error(error)}. Write it again with "
                "`ocd detect --overwrite`."
            ) from error
