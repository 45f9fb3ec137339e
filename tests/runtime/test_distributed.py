"""Two processes with two simulated devices each, on the loopback."""

import json
import shutil
import signal
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import psutil
import pytest
from support import (
    ROOT,
    compute_relative_error,
    load_trainable_params,
    make_coda_config,
    make_tiny_config,
    make_train_command,
    read_metrics,
    wait_until,
    write_photos,
)

import ocd
from ocd.runtime import sharding
from ocd.storage import list_directory

LAUNCH = [sys.executable, ROOT / "launch/local.py", "--processes=2", "--cpu-devices=2"]
OCD = [sys.executable, "-c", "import sys, ocd.cli; sys.exit(ocd.cli.main())"]
SLOW = pytest.mark.slow
COMPARED_METRICS = {"step", "loss", "gradient_norm", "val/error", "val/delta"}


def run_on_two_processes(command):
    return subprocess.run(
        [*LAUNCH, "--", *command], check=True, timeout=3600, stdout=subprocess.PIPE
    ).stdout


def assert_runs_match(actual, expected):
    for record, expected_record in zip(read_metrics(actual), read_metrics(expected), strict=True):
        for key in COMPARED_METRICS & expected_record.keys():
            expected_value = pytest.approx(expected_record[key], rel=1e-4, abs=1e-6)
            assert record[key] == expected_value, (record["step"], key)
    error = compute_relative_error(load_trainable_params(actual), load_trainable_params(expected))
    assert error < 1e-2


@pytest.fixture(scope="module")
def make_config(tiny_base, tiny_dinov2, coco):
    def make_method_config(method):
        is_coda = method == "coda"
        config = make_coda_config(tiny_base, tiny_dinov2, coco) if is_coda else make_tiny_config()
        config.denoiser.width = 16
        config.slots.hidden = 512  # large enough for FSDP to split
        config.update(eval_sheets=1, concepts={"images": 8}, sampling={"steps": 2})
        config.optimizer.learning_rate.update(backbone=1e-4, slots=1e-4, denoiser=1e-4)
        return config

    return make_method_config


@pytest.fixture(scope="module")
def get_single_process_run(make_config, tmp_path_factory):
    """A function that returns a method's run directory, and trains it on the first call."""

    @cache
    def train_method(method):
        directory = tmp_path_factory.mktemp(method)
        ocd.train(make_config(method), directory)
        return directory

    return train_method


@SLOW
@pytest.mark.parametrize("method, fsdp", [("codit", 4), ("codit", 1), ("coda", 1), ("coda", 2)])
def test_two_process_training_matches_and_resumes_single_process(
    method, fsdp, make_config, get_single_process_run, tmp_path, empty_cache
):
    config = make_config(method)
    two_process_run = tmp_path / "two"
    run_on_two_processes(make_train_command(config, two_process_run, f"--config.fsdp={fsdp}"))
    single_process_run = get_single_process_run(method)
    assert_runs_match(two_process_run, single_process_run)
    assert len(list(two_process_run.glob("events.*"))) == 1
    assert (two_process_run / "concepts.safetensors").exists()

    for run, name in [(single_process_run, "then two"), (two_process_run, "then one")]:
        shutil.rmtree(shutil.copytree(run, tmp_path / name) / "checkpoints/6")
    run_on_two_processes(make_train_command(config, tmp_path / "then two", f"--config.fsdp={fsdp}"))
    ocd.train(config, tmp_path / "then one")
    assert_runs_match(tmp_path / "then two", single_process_run)
    assert_runs_match(tmp_path / "then one", single_process_run)


@SLOW
def test_two_process_evaluation_and_generation_match_single_process(
    pixel_run, tiny_dinov2, tmp_path
):
    run = shutil.copytree(pixel_run, tmp_path / "run")
    options = {"metrics": "segmentation,reconstruction,composed", "networks": "dinov2", "steps": 2}
    options["dinov2"] = tiny_dinov2
    stdout = run_on_two_processes(
        [*OCD, "evaluate", run, "--json", *(f"--{k}={v}" for k, v in options.items())]
    )
    stdout = stdout[stdout.index(b"{") :]  # Gloo, which joins CPU hosts, logs to stdout
    assert json.loads(stdout) == pytest.approx(
        ocd.load(run).evaluate(**options), rel=1e-2, abs=1e-3
    )
    run_on_two_processes(
        [*OCD, "generate", run, write_photos(tmp_path / "in", 3), f"--out={tmp_path}"]
    )
    assert list_directory(tmp_path / "reconstructions") == {
        ".ocd-output",
        "00.png",
        "01.png",
        "02.png",
    }


@pytest.mark.parametrize(
    "signal_number, target_index",
    [(signal.SIGTERM, 1), *(pytest.param(signal.SIGKILL, host, marks=SLOW) for host in (0, 1))],
)
def test_signal_to_one_process_terminates_both(tmp_path, signal_number, target_index):
    config = make_tiny_config()
    run = tmp_path / "run"
    config.update(steps=10**6, eval_every=0, checkpoint_every=10**5)
    command = [*LAUNCH, "--grace=900", "--", *make_train_command(config, run)]
    with psutil.Popen(command) as launcher:
        wait_until(
            lambda: (
                (run / "metrics.jsonl").exists()
                and (run / "metrics.jsonl").read_text().count("\n") > 2
            ),
            launcher,
        )
        hosts = sorted(launcher.children(), key=lambda child: child.environ()["OCD_HOST"])
        launcher.suspend()  # so that the hosts must propagate the signal themselves
        hosts[target_index].send_signal(signal_number)
        try:
            wait_until(
                lambda: all(h.status() == psutil.STATUS_ZOMBIE for h in hosts), launcher, 600
            )
        finally:
            launcher.resume()
            launcher.terminate()
    if signal_number == signal.SIGTERM:
        assert launcher.returncode == 143
        assert ocd.load(run).step >= read_metrics(run)[-1]["step"] > 0
    else:
        assert launcher.returncode not in (0, 1, 2) and ocd.load(run).step == 0


def test_make_mesh_accepts_gpus_of_several_nodes(monkeypatch):
    devices = [
        SimpleNamespace(
            id=i, slice_index=i // 4, process_index=i // 4, platform="gpu", device_kind="H100"
        )
        for i in range(8)
    ]
    monkeypatch.setattr(sharding.jax, "devices", lambda: devices)
    monkeypatch.setattr(sharding, "Mesh", lambda grid, *_: grid)
    grid = sharding.make_mesh(fsdp=4)  # so that the weights are gathered within a node
    assert [{device.slice_index for device in fsdp_group} for fsdp_group in grid] == [{0}, {1}]
