"""Measures the time and memory of `ObjectIndex` on a table of random objects."""

import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.commands import make_parser
from ocd.inference.search import ObjectIndex
from ocd.masks.rle import encode_rle
from ocd.outputs.hashing import hash_file
from ocd.outputs.object_table import TABLE_NAME, ModelRecord, open_table_writer

IMAGE_SIZE = 480, 640
OBJECTS_PER_IMAGE = 20
BOX_SIZE = 160  # neighboring boxes of an image mostly overlap
BOX_STRIDE = 16
THUMBNAIL_BYTES = 800
QUERY_COUNT = 5
QUERY_NAME = "query.png"


def write_table(directory: Path, object_count: int, embedding_size: int) -> None:
    """Writes a table whose first image is the file `QUERY_NAME`."""
    Image.new("RGB", IMAGE_SIZE[::-1]).save(directory / QUERY_NAME)
    rng = np.random.default_rng(0)
    boxes = [(BOX_STRIDE * index, 0, BOX_SIZE, BOX_SIZE) for index in range(OBJECTS_PER_IMAGE)]
    masks = [encode_rle(np.ones((BOX_SIZE, BOX_SIZE), bool), box, IMAGE_SIZE) for box in boxes]
    record = ModelRecord("./model", None, None, "float32", "", {})
    with open_table_writer(directory / TABLE_NAME, record) as writer:
        for image_id, start in enumerate(range(0, object_count, OBJECTS_PER_IMAGE)):
            embeddings = rng.random((OBJECTS_PER_IMAGE, embedding_size), np.float32) - 0.5
            embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
            image_hash = rng.bytes(32).hex() if image_id else hash_file(directory / QUERY_NAME)
            image = {"image_id": image_id, "file_name": f"{image_id}.jpg", "crop": None}
            image |= {"image_sha256": image_hash, "area": BOX_SIZE**2}
            thumbnail = rng.bytes(THUMBNAIL_BYTES * OBJECTS_PER_IMAGE)
            rows = [
                image
                | {"id": start + index, "bbox": boxes[index], "segmentation": masks[index]}
                | {"score": rng.random(), "embedding": embeddings[index]}
                | {"thumbnail": thumbnail[index * THUMBNAIL_BYTES :][:THUMBNAIL_BYTES]}
                for index in range(min(OBJECTS_PER_IMAGE, object_count - start))
            ]
            writer.add_rows(rows)


def measure_search(directory: Path) -> dict[str, float]:
    start_time = time.perf_counter()
    index = ObjectIndex(directory)
    load_seconds = time.perf_counter() - start_time
    query_seconds = []
    for query in range(QUERY_COUNT):
        start_time = time.perf_counter()
        index.search(directory / QUERY_NAME, (query * BOX_SIZE // 2, 0))
        query_seconds.append(time.perf_counter() - start_time)
    start_time = time.perf_counter()
    index.find_categories()
    return {
        "file_mib": (directory / TABLE_NAME).stat().st_size / 2**20,
        "load_seconds": load_seconds,
        "median_query_seconds": statistics.median(query_seconds),
        "max_query_seconds": max(query_seconds),
        "category_seconds": time.perf_counter() - start_time,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,  # KiB on Linux
    }


def main(argv: list[str]) -> None:
    parser = make_parser("search")
    parser.add_argument("--objects", type=int, default=1_000_000)
    parser.add_argument("--sizes", type=int, nargs="+", default=[128, 768], help="of embeddings")
    args = parser.parse_args(argv)
    for size in args.sizes:
        with (
            tempfile.TemporaryDirectory() as directory,
            # A new process, so that the peak memory is that of one size.
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            write_table(Path(directory), args.objects, size)
            metrics = pool.submit(measure_search, Path(directory)).result()
        metrics = {name: round(value, 3) for name, value in metrics.items()}
        print(json.dumps({"objects": args.objects, "embedding_size": size} | metrics), flush=True)
