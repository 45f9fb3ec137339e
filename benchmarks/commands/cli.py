"""Times each command and its Python call, on a small input and on one ten times as large.

It downloads DINOv2-S for `photos`. Its caches start empty, and each command runs once untimed.
"""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import ocd
from benchmarks import synthetic_data
from benchmarks.commands import make_parser
from benchmarks.processes import ProcessProfile, profile_process
from ocd.runtime.startup import initialize_jax

Case = tuple[list[Any], Callable[[], object] | None]  # the command's arguments, and the Python call
UNTRAINED_OVERRIDES: dict[str, Any] = {"steps": 0, "eval_every": 0, "concepts.images": 64}


def run_command(arguments: list[Any]) -> ProcessProfile:
    return profile_process([Path(sys.executable).with_name("ocd"), *arguments])


def format_flags(preset: str, overrides: dict[str, Any]) -> list[str]:
    return [f"--config={preset}", *(f"--config.{key}={value}" for key, value in overrides.items())]


def make_temporary_directory() -> Path:
    return Path(tempfile.mkdtemp(dir="."))


@cache
def write_photos(count: int) -> list[Path]:
    return synthetic_data.write_coco_dataset(Path(f"coco{count}"), count)


@cache
def write_run(preset: str, width: int = 64) -> Path:
    """Writes an untrained run, which is as fast as a trained one."""
    overrides = UNTRAINED_OVERRIDES | {"denoiser.width": width}
    overrides |= (
        {"data.dir": write_photos(10)[0].parent}
        if preset == "photos"
        else {"data.train_scenes": 64}
    )
    directory = make_temporary_directory()
    run_command(["train", *format_flags(preset, overrides), f"--workdir={directory}"])
    return directory


load_model = cache(ocd.load)


def make_prepare_case(count: int) -> Case:
    overrides = {"data.dir": write_photos(count)[0].parent, "data.crops": 1, "data.flip": False}
    return ["prepare", *format_flags("photos:codit", overrides)], None


def make_train_case(steps: int) -> Case:
    overrides = {"steps": steps, "optimizer.decay_steps": 5000, "data.train_scenes": 2000}
    flags = ["train", *format_flags("demo", overrides), f"--workdir={make_temporary_directory()}"]
    return flags, lambda: ocd.train(ocd.preset("demo", overrides), make_temporary_directory())


def make_evaluate_case(count: int) -> Case:
    flags = ["evaluate", write_run("demo"), f"--images={count}"]
    return flags, lambda: load_model(write_run("demo")).evaluate(images=count)


def make_segment_case(count: int) -> Case:
    flags = [
        "segment",
        write_run("photos"),
        *write_photos(count),
        f"--out={make_temporary_directory()}",
    ]
    return flags, lambda: [
        load_model(write_run("photos")).overlay(path).size for path in write_photos(count)
    ]


def make_encode_case(count: int) -> Case:
    flags = [
        "encode",
        write_run("photos"),
        *write_photos(count),
        f"--out={make_temporary_directory()}",
    ]
    return flags, lambda: load_model(write_run("photos")).encode(write_photos(count))


def make_score_case(count: int) -> Case:
    from ocd import metrics

    mask = synthetic_data.generate_label_map(0, synthetic_data.SLOT_COUNT, (512, 512))
    directory = make_temporary_directory()
    for path in write_photos(count):
        Image.fromarray(mask).save(directory / f"{path.stem}.png")
    flags = ["score", directory, "--dataset=coco", f"--data={write_photos(count)[0].parents[1]}"]
    return flags, lambda: [metrics.segmentation(mask.T, mask) for _ in range(count)]


def make_generate_case(count: int) -> Case:
    flags = [
        "generate",
        write_run("demo"),
        *write_photos(count),
        f"--out={make_temporary_directory()}",
    ]
    return flags, lambda: load_model(write_run("demo")).generate(
        load_model(write_run("demo")).encode(write_photos(count))
    )


def make_edit_case(kilopixels: int) -> Case:
    model = load_model(write_run("demo"))
    path = make_temporary_directory() / "photo.jpg"
    size = np.sqrt(kilopixels / 12_000) * np.array([4000, 3000])
    Image.open(write_photos(10)[0]).resize(size.astype(int).tolist()).save(path)
    flags = [
        "edit",
        write_run("demo"),
        path,
        "--remove=0",
        "--keep",
        f"--out={make_temporary_directory()}/edited.jpg",
    ]
    return flags, lambda: model.generate(model.encode(path).without(0), keep=path)


def make_export_case(width: int) -> Case:
    flags = ["export", write_run("demo", width), f"--out={make_temporary_directory()}"]
    return flags, lambda: ocd.load(write_run("demo", width)).export(make_temporary_directory())


def make_detect_case(count: int) -> Case:
    run, paths = write_run("photos"), write_photos(count)
    flags = ["detect", run, *paths, f"--out={make_temporary_directory()}"]
    return flags, lambda: [load_model(run).detect(path) for path in paths]


def make_search_case(count: int) -> Case:
    directory = make_temporary_directory()
    paths = write_photos(count)
    run_command(["detect", write_run("demo"), *paths, f"--out={directory}"])
    y, x = np.argwhere(load_model(write_run("demo")).detect(paths[0])[0].mask)[0].tolist()
    flags = ["search", directory, paths[0], f"--at={x},{y}"]
    return flags, lambda: ocd.ObjectIndex(directory).search(paths[0], (x, y))


def make_track_case(count: int) -> Case:
    run, frames = write_run("photos"), make_temporary_directory()
    photo = Image.open(write_photos(10)[0])
    for index in range(count):  # a slow pan
        photo.rotate(0, translate=(index, 0)).save(frames / f"{index}.jpg")
    flags = ["track", run, frames, f"--out={make_temporary_directory()}"]
    return flags, lambda: [scene.labels.shape for scene in load_model(run).track(frames)]


def make_compare_case(count: int) -> Case:
    source = write_run("demo")
    load_model(source).evaluate(images=2, out=source / "evaluations")
    runs = [shutil.copytree(source, make_temporary_directory() / "run") for _ in range(count)]
    return ["compare", *runs], lambda: ocd.compare(runs)


# For each command: its case, the unit of its input, the warm-up size, and the timed sizes.
CASES: dict[str, tuple[Callable[[int], Case], str, *tuple[int, ...]]] = {
    "prepare": (make_prepare_case, "photos", 19, 20, 200),
    "train": (make_train_case, "steps", 50, 50, 500),
    "evaluate": (make_evaluate_case, "scenes", 50, 50, 500),
    "segment": (make_segment_case, "photos", 1, 1, 10, 100),
    "encode": (make_encode_case, "photos", 10, 10, 100),
    "score": (make_score_case, "masks", 100, 100, 1000),
    "generate": (make_generate_case, "photos", 10, 10, 100),
    "edit": (make_edit_case, "kilopixels", 1200, 1200, 12_000),
    "export": (make_export_case, "channels", 64, 64, 256),  # about ten times the weights
    "compare": (make_compare_case, "runs", 3, 3, 30),
    "detect": (make_detect_case, "photos", 1, 10, 100),
    "search": (make_search_case, "photos", 10, 10, 100),
    "track": (make_track_case, "frames", 2, 10, 100),
}


def print_timings(name: str) -> None:
    make_case, unit, *sizes = CASES[name]
    for index, size in enumerate(sizes):
        arguments, call = make_case(size)
        profile = run_command(arguments)
        python_seconds = ""
        if call:
            start_time = time.perf_counter()
            call()
            python_seconds = f"{time.perf_counter() - start_time:.2f}"
        if index:
            label = f"{name}, {size} {unit}"
            peak_gib = profile.peak_mib / 1024
            print(
                f"{label:28}{profile.seconds:12.1f}{peak_gib:10.2f}{python_seconds:>11}", flush=True
            )


def main(argv: list[str]) -> None:
    parser = make_parser("cli")
    parser.add_argument("--commands", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ.update(OCD_CACHE=f"{directory}/cache", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        initialize_jax()  # the Python calls share the commands' compilation cache
        print(f"{'':28}{'command, s':>12}{'peak GiB':>10}{'Python, s':>11}")
        command = [sys.executable, "-c", "import jax, flax.linen"]
        seconds = min(profile_process(command).seconds for _ in range(3))
        print(f"{'importing JAX and Flax':28}{seconds:12.1f}")
        for name in args.commands:
            print_timings(name)
