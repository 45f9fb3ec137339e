"""The presets at full size, and inputs large enough to show how time and memory grow."""

import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image
from support import (
    ROOT,
    make_image,
    make_tiny_config,
    make_train_command,
    read_metrics,
    run_ocd,
    wait_until,
)

import ocd
from benchmarks.commands.building import measure_build
from benchmarks.commands.editing import measure_editing
from benchmarks.commands.tracking import measure_tracking

pytestmark = pytest.mark.slow
SEEDS = (0, 1, 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_demo_segments_generates_and_removes_shapes(tmp_path, seed):
    run_ocd("train", "--config=demo", f"--config.seed={seed}", f"--workdir={tmp_path}")
    scores = json.loads(run_ocd("evaluate", tmp_path, "--json")[0])
    assert scores["fg_ari"] >= 75 and scores["mbo_instance"] >= 55
    probed = json.loads(run_ocd("evaluate", tmp_path, "--json", "--metrics=properties")[0])
    assert probed["probe_colour"] > 4 * probed["shuffled_probe_colour"]
    assert probed["probe_position"] < probed["shuffled_probe_position"] / 5
    metrics = measure_editing(ocd.load(tmp_path), "val", scenes=256)
    assert metrics["mse_ratio"] < 0.5 and metrics["removed"] >= 0.8
    assert "Healthy" in (tmp_path / "report.html").read_text()
    tracking = measure_tracking(ocd.load(tmp_path), clip_count=10)
    assert tracking["track"]["video_fg_ari"] >= tracking["independent"]["frame_fg_ari"] - 10
    page, output_directory = ROOT / "docs/editing", tmp_path / "images"
    subprocess.run(
        [sys.executable, page / "draw.py", tmp_path, f"--out={output_directory}"], check=True
    )
    assert {p.name for p in output_directory.rglob("*")} == {
        p.name for p in (page / "out").rglob("*")
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_coda_demo_segments_shapes(tmp_path, seed):
    run_ocd("train", "--config=coda_demo", f"--config.seed={seed}", f"--workdir={tmp_path}")
    assert json.loads(run_ocd("evaluate", tmp_path, "--json")[0])["fg_ari"] >= 70
    assert "Healthy" in (tmp_path / "report.html").read_text()


def test_photos_improves_on_its_initialization(shared, tmp_path):
    scores = []
    for seed in SEEDS:
        run, data = tmp_path / str(seed), f"--config.data.dir={shared}/data/coco"
        run_ocd("train", "--config=photos", data, f"--config.seed={seed}", f"--workdir={run}")
        first, *_, last = read_metrics(run)
        scores.append(
            [[record["val/fg_ari"], record["val/mbo_instance"]] for record in (first, last)]
        )
    before, after = np.mean(scores, axis=0)
    assert np.all(after >= [42, 27.5]) and np.all(after - before >= [2, 0.5])


def test_dataset_over_one_gigabyte_builds_and_trains(tmp_path, empty_cache):
    (tmp_path / "noise").mkdir()
    rng = np.random.default_rng(0)
    for index in range(3000):  # noise, as it does not compress
        pixels = rng.integers(0, 256, (374, 374, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "noise" / f"{index}.bmp")
    keys = [f"data.dir={tmp_path}/noise", "steps=5", "eval_images=8"]
    run_ocd(
        "train", "--config=photos", f"--workdir={tmp_path}/run", *(f"--config.{k}" for k in keys)
    )
    assert sum(p.stat().st_size for p in empty_cache.glob("datasets/folder-train-*/*")) > 2**30
    assert read_metrics(tmp_path / "run")[-1]["step"] == 5


def test_segment_memory_is_constant_in_the_number_of_images(feature_run, tmp_path):
    peaks = []
    for count in (60, 600):
        (directory := tmp_path / str(count)).mkdir()
        for index in range(count):
            make_image(index, 300 + index % 60 * 40, 900).save(directory / f"{index}.jpg")
        peaks.append(run_ocd("segment", feature_run, directory, f"--out={directory}/out")[1])
        assert len(list(directory.glob("out/masks/*.png"))) == count
    assert peaks[1] < 1.2 * peaks[0]


def test_coco_dataset_builds_in_constant_memory():
    small, large = map(measure_build, (1000, 10_000))
    assert large["worker_mib"] < 1.2 * small["worker_mib"]
    assert large["build_mib"] - large["parse_mib"] < 100


def test_host_memory_is_constant_over_20000_steps(tmp_path):
    config = make_tiny_config()
    config.update(steps=20_000, log_every=50, checkpoint_every=1000, eval_every=1000, eval_sheets=1)
    process, resident_mib = psutil.Popen(make_train_command(config, tmp_path / "run")), []
    for step in (4000, 19_000):
        wait_until((tmp_path / f"run/checkpoints/{step}").exists, process, seconds=9000)
        resident_mib.append(process.memory_info().rss / 2**20)
    print(f"MiB at steps 4,000 and 19,000: {resident_mib}")
    assert process.wait() == 0 and resident_mib[1] < 1.05 * resident_mib[0]


@pytest.mark.parametrize("preset", ["coda_coco", "codit_clevrtex"])
def test_full_size_step_lowers_for_accelerators_and_communicates_only_gradients(preset):
    command = [sys.executable, "-m", "benchmarks", "pods", preset]
    print(report := json.loads(subprocess.check_output(command, cwd=ROOT)))
    assert report["splash_calls_on_tpu"] > 0 and report["cudnn_calls_on_cuda"] > 0
    # Slot Attention's gradients are summed once for each of its iterations.
    assert 1 <= report["traffic_mb"]["all-reduce"] / report["trainable_mb"] < 1.4
    assert sum(report["traffic_mb"].values()) - report["traffic_mb"]["all-reduce"] < 1
