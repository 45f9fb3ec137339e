"""Fault injection in training: corrupt files, signals, non-finite values and a full disk."""

import os
import shutil
import signal
import subprocess
import time

import jax
import numpy as np
import pytest
from support import (
    load_trainable_params,
    make_photos_config,
    make_tiny_config,
    make_train_command,
    read_metrics,
    remove_timing,
    wait_until,
)

import ocd
from ocd import UserError
from ocd.checkpoints.files import read_item, read_shapes
from ocd.training.inputs import prepare_inputs
from ocd.training.run import Run


@pytest.fixture
def run(pixel_run, tmp_path):
    return shutil.copytree(pixel_run, tmp_path / "run")


def assert_same_run(actual, expected):
    assert remove_timing(read_metrics(actual)) == remove_timing(read_metrics(expected))
    np.testing.assert_equal(load_trainable_params(actual), load_trainable_params(expected))


def list_checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def flip_one_bit(directory):
    path = max(
        filter(lambda p: p.is_file(), directory.rglob("d/*")), key=lambda p: p.stat().st_size
    )
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_corrupt_checkpoint_falls_back_to_previous_checkpoint(run, pixel_run, log):
    flip_one_bit(run / "checkpoints/6/trainable")
    assert ocd.load(run).step == 3 and "6 is damaged" in log.text
    assert list_checkpoints(run) == ["0", "3", "6"]
    ocd.train(make_tiny_config(), run)
    assert list_checkpoints(run)[:3] == ["0", "3", "6"] and list_checkpoints(run)[3].startswith(
        "damaged-6"
    )
    assert_same_run(run, pixel_run)


def test_train_without_valid_checkpoint_raises_and_modifies_no_file(run):
    shutil.rmtree(run / "checkpoints/0/optimizer")
    (run / "checkpoints/3/origin/metadata").write_text("")
    for path in [run / "checkpoints/6/checksums.json", *run.glob("checkpoints/6/optimizer/d/*")]:
        path.unlink()
    before = {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}
    with pytest.raises(UserError, match=r"(?s)No checkpoint can be read.*6 is.*3 is.*0 is"):
        ocd.train(make_tiny_config(), run)
    assert before == {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}


def make_retention_config(**overrides):
    config = make_tiny_config()
    config.update(checkpoint_every=1, keep_every=2, eval_every=0, profile_step=2)
    config.update(**overrides)
    return config


@pytest.fixture(scope="module")
def retention_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retention_run")
    ocd.train(make_retention_config(), directory)
    return directory


def test_checkpoint_manager_keeps_last_three_and_multiples_of_keep_every(retention_run):
    assert list_checkpoints(retention_run) == ["2", "4", "5", "6"]


def test_checkpoint_manager_keeps_permanent_checkpoints_after_keep_every_changes(
    retention_run, tmp_path
):
    run = shutil.copytree(retention_run, tmp_path / "run")
    ocd.train(make_retention_config(steps=9, keep_every=0), run)
    assert list_checkpoints(run) == ["2", "4", "6", "7", "8", "9"]


def test_profile_step_writes_trace(retention_run):
    assert any(retention_run.glob("plugins/profile/*/*.xplane.pb"))


@pytest.mark.parametrize(
    "signal_number, exception_type",
    [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)],
)
def test_train_interrupted_by_signal_resumes_exactly(
    pixel_run, tmp_path, monkeypatch, signal_number, exception_type
):
    def train_step_with_signal(self, step, batch, train_step=Run.train_step):
        if step == 5:
            os.kill(os.getpid(), signal_number)
        return train_step(self, step, batch)

    before = signal.getsignal(signal_number)
    with monkeypatch.context() as patch, pytest.raises(exception_type):
        patch.setattr(Run, "train_step", train_step_with_signal)
        ocd.train(make_tiny_config(), tmp_path)
    assert ocd.load(tmp_path).step == 5 and signal.getsignal(signal_number) == before
    ocd.train(make_tiny_config(), tmp_path)
    assert_same_run(tmp_path, pixel_run)


def test_train_skips_nonfinite_steps(tiny_dinov2, coco, tmp_path, empty_cache):
    config = make_photos_config(tiny_dinov2, coco)
    config.update(batch_size=4, log_every=1, checkpoint_every=1, keep_every=1, eval_every=0)
    config.data.update(crops=1, flip=False)
    config.backbone.components = 0
    config.slots.init = "random"
    prepare_inputs(config)
    shard = next(empty_cache.glob("encoded/*/000000.npy"))
    features = np.load(shard)
    features[3] = np.nan  # one of the eight images, so one step in each two
    np.save(shard, features)
    ocd.train(config, tmp_path / "run")
    records = read_metrics(tmp_path / "run")[1:]
    assert sum(record["skipped_steps"] for record in records) == 3
    for record in records:
        directories = (
            tmp_path / f"run/checkpoints/{step}" for step in (record["step"] - 1, record["step"])
        )
        if record["step"] > 1:
            contents = [read_checkpoint_bytes(directory) for directory in directories]
            assert (
                (contents[0] == contents[1])
                == bool(record["skipped_steps"])
                == ("loss" not in record)
            )


def read_checkpoint_bytes(directory):
    trees = [
        read_item(directory, item, read_shapes(directory, item))
        for item in ("trainable", "optimizer")
    ]
    return [leaf.tobytes() for leaf in jax.tree.leaves(trees)]


@pytest.mark.parametrize("checkpoint_every", [1, 100])
def test_diverging_run_stops_with_finite_checkpoint(tmp_path, checkpoint_every):
    config = make_tiny_config()
    config.update(steps=50, eval_every=0, checkpoint_every=checkpoint_every)
    config.optimizer.learning_rate.denoiser = 1e30  # from step 2, after the warm-up
    with pytest.raises(UserError, match="not finite in 10 steps in a row, after step 2"):
        ocd.train(config, tmp_path)
    assert ocd.load(tmp_path).step == (1 if checkpoint_every == 1 else 0)


def test_train_on_full_disk_fails_without_corrupting_checkpoints(run, pixel_run, tmp_path):
    if not shutil.which("unshare") or subprocess.call(["unshare", "-rm", "true"]):
        pytest.skip("needs a mount namespace, to make a small disk")
    shutil.rmtree(run / "checkpoints/6")
    (disk := tmp_path / "disk").mkdir()
    script = """mount -t tmpfs -o size=4m small disk && cp -r run/. disk &&
        head -c $(($(df -B1 --output=avail disk | tail -1) - 90000)) /dev/zero > disk/.filler
        "$@"; status=$?; rm -r run disk/.filler; cp -r disk run; exit $status"""
    command = ["unshare", "-rm", "sh", "-c", script, "sh"]
    command += make_train_command(make_tiny_config(), disk, "--config.eval_every=0")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert "disk is full" in result.stderr.splitlines()[-1] and list_checkpoints(run) == ["0", "3"]
    ocd.train(make_tiny_config(), run)
    np.testing.assert_equal(load_trainable_params(run), load_trainable_params(pixel_run))


@pytest.mark.slow
@pytest.mark.parametrize("kill_count", [4, 20])
def test_repeatedly_killed_run_matches_uninterrupted_run(
    kill_count, tiny_dinov2, coco, tmp_path, monkeypatch
):
    config = make_photos_config(tiny_dinov2, coco)
    rng = np.random.default_rng(0)
    run = tmp_path / "run"
    cache = tmp_path / "cache"
    config.update(
        steps=30 * kill_count, batch_size=16, log_every=4, checkpoint_every=6, eval_every=60
    )
    config.data.crops = 30 if kill_count == 4 else 100
    monkeypatch.setenv("OCD_CACHE", str(cache))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # so that the command uses its default

    def count_paths(pattern, root=run):
        return len(list(root.glob(pattern)))

    def get_latest_step():
        return max((int(p.name) for p in run.glob("checkpoints/*") if p.name.isdigit()), default=0)

    kill_conditions = {  # `shard_count` and `step` are the values before each launch
        "dataset": lambda: count_paths("datasets/*", cache) > 0,
        "cache": lambda: count_paths("encoded/*/*.npy", cache) > shard_count,
        "save": lambda: get_latest_step() > step and count_paths("checkpoints/*tmp/trainable*") > 0,
        "training": lambda: get_latest_step() > step,
    }
    phases = ["dataset", "cache", "save", "training"]
    if kill_count == 20:
        phases = ["dataset", *4 * ["cache"], *5 * ["save", "training", "training"]]
    for phase in phases:
        shard_count = count_paths("encoded/*/*.npy", cache)
        step = get_latest_step()
        with subprocess.Popen(make_train_command(config, run)) as process:
            wait_until(kill_conditions[phase], process, poll_seconds=0.002)
            time.sleep(rng.uniform(0, {"training": 0.2, "cache": 0.05}.get(phase, 0.005)))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert 0 < get_latest_step() < config.steps
    subprocess.run(make_train_command(config, run), check=True)
    assert any(cache.glob("compiled/*"))

    monkeypatch.setenv("OCD_CACHE", str(tmp_path / "clean cache"))
    ocd.train(config, tmp_path / "uninterrupted")
    assert_same_run(run, tmp_path / "uninterrupted")
