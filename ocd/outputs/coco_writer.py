"""Streams detected objects to a COCO dataset file, one record per line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

CATEGORY = {"id": 1, "name": "object", "supercategory": "object"}
IMAGES_HEADER = '"images": [\n'


class CocoWriter:
    """Writes annotations as they arrive, and keeps only the images' records until the end."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._separator = ""
        self.image_lines: list[str] = []

    def add_image(self, image: dict[str, Any], objects: list[dict[str, Any]]) -> None:
        """Adds an entry of `images`, and an annotation for each row of the object table."""
        self.image_lines.append(json.dumps(image))
        for row in objects:
            annotation = {key: row[key] for key in ("id", "image_id", "bbox", "area", "score")}
            annotation |= {"category_id": CATEGORY["id"], "iscrowd": 0}
            annotation["segmentation"] = row["segmentation"]
            self._file.write(self._separator + json.dumps(annotation, allow_nan=False))
            self._separator = ",\n"


@contextmanager
def open_coco_writer(path: Path, info: dict[str, Any]) -> Iterator[CocoWriter]:
    """Yields a writer, and completes the file if the block succeeds.

    The file is ASCII. A byte of a file name that is not valid UTF-8 becomes an escaped surrogate,
    which Python's `open` maps back to that byte.
    """
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.write(f'{{"info": {json.dumps(info)},\n"licenses": [],\n')
        file.write(f'"categories": {json.dumps([CATEGORY])},\n"annotations": [\n')
        yield (writer := CocoWriter(file))
        file.write("\n],\n" + IMAGES_HEADER + ",\n".join(writer.image_lines) + "\n]}\n")


def iterate_image_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the `images` of a file that is unchanged since `open_coco_writer` wrote it."""
    with path.open(encoding="ascii") as file:
        for line in file:
            if line == IMAGES_HEADER:
                break
        yield from (json.loads(line.rstrip(",\n")) for line in file if line.startswith("{"))
