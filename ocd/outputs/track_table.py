"""Writes tracks.parquet, with one row for each visible track in each frame."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ocd.storage import escape_path

ROW_GROUP_SIZE = 4096
COLUMN_TYPES = {
    "video": pa.string(),
    "frame": pa.int32(),
    "time": pa.float64(),
    "track_id": pa.int32(),
    "box": pa.list_(pa.int32(), 4),
    "area": pa.int32(),
    "score": pa.float32(),
}

Row = dict[str, Any]  # has the keys of `COLUMN_TYPES`, and "embedding"


def read_video_names(path: Path) -> set[str]:
    with path.open("rb") as file:
        batches = pq.ParquetFile(file).iter_batches(columns=["video"])
        return {name for batch in batches for name in batch["video"].unique().to_pylist()}


class TrackTableWriter:
    """Holds at most one row group in memory. `embedding_size` is that of every row."""

    def __init__(self, path: Path, embedding_size: int) -> None:
        self._schema = pa.schema(
            COLUMN_TYPES | {"embedding": pa.list_(pa.float32(), embedding_size)}
        )
        self._file = path.open("wb")
        self._writer = pq.ParquetWriter(self._file, self._schema, use_dictionary=["video"])
        self._rows: list[Row] = []

    def add_rows(self, rows: list[Row]) -> None:
        self._rows += rows
        if len(self._rows) >= ROW_GROUP_SIZE:
            self._write_row_group()

    def close(self) -> None:
        with self._file, self._writer:
            self._write_row_group()

    def _write_row_group(self) -> None:
        rows, self._rows = self._rows, []
        for row in rows:
            row["video"] = escape_path(row["video"])
        if rows:
            self._writer.write_table(pa.Table.from_pylist(rows, self._schema))
