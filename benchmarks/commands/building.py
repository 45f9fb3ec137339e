"""Measures the time and memory of building a COCO-layout dataset at two sizes."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks import synthetic_data
from benchmarks.commands import make_parser
from benchmarks.processes import profile_process

PREAMBLE = """
import json, sys
from pathlib import Path
from ocd.data.builder import build_dataset
from ocd.data.sources.coco import make_official_layout_builder
root = Path(sys.argv[1])
"""
PROGRAMS = {
    "parse": PREAMBLE + "content = json.loads(next(root.glob('ann*/*')).read_bytes())",
    "build": PREAMBLE + "build_dataset(make_official_layout_builder('val', root), root / 'cache')",
}


def measure_build(image_count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        synthetic_data.write_coco_dataset(root, image_count)
        parse = profile_process([sys.executable, "-c", PROGRAMS["parse"], root])
        build = profile_process([sys.executable, "-c", PROGRAMS["build"], root])
        stored_bytes = sum(path.stat().st_size for path in root.glob("cache/datasets/*/*"))
    metrics = {
        "images": image_count,
        "seconds": build.seconds,
        "images_per_second": image_count / build.seconds,
        "parse_mib": parse.peak_mib,
        "build_mib": build.peak_mib,
        "worker_mib": build.worker_peak_mib,
        "gb": stored_bytes / 1e9,
    }
    return {name: round(value, 1) for name, value in metrics.items()}


def main(argv: list[str]) -> None:
    parser = make_parser("building")
    parser.add_argument("--images", type=int, default=50_000)
    args = parser.parse_args(argv)
    for image_count in (args.images // 10, args.images):
        print(json.dumps(measure_build(image_count)), flush=True)
