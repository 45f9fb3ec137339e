"""The package, installed outside the checkout with neither PyTorch nor TensorFlow."""

import json
import shutil
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from environments import create_venv, get_user_environment
from support import ROOT, read_metrics, write_coco

import ocd

pytestmark = pytest.mark.slow

COMPONENT_SETTINGS = {
    "backbone.name": "my_lab:PatchBackbone",
    "backbone.kwargs.width": 8,
    "slots.name": "my_lab:SoftKMeans",
    "denoiser.name": "my_lab:PooledDenoiser",
    "data.name": "my_lab:load_examples",
    "data.kwargs.count": 12,
    "losses.norm": '{"name": "my_lab:compute_norm_loss", "kwargs": {"power": 2}}',
    "optimizer.name": "adamw",
    "optimizer.warmup_steps": 1,
    "optimizer.decay_steps": 4,
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A wheel, built from the sdist."""
    directory = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", ROOT, f"--outdir={directory}"]
    subprocess.run(command, check=True, cwd=directory, env=get_user_environment())
    (path,) = directory.glob("*.whl")
    return path


def test_installed_wheel_runs_components_from_outside_the_checkout(wheel, tmp_path):
    shutil.copy(ROOT / "tests/helpers/my_lab.py", tmp_path)
    environment = get_user_environment() | {"PYTHONPATH": str(tmp_path)}
    program = create_venv(tmp_path / "venv", "3.14", [wheel]) / "ocd"

    def run_ocd(*arguments):
        return subprocess.check_output([program, *arguments], cwd=tmp_path, env=environment)

    flags = [f"--config.{key}={value}" for key, value in COMPONENT_SETTINGS.items()]
    for workdir, steps in [("uninterrupted", 4), ("resumed", 2), ("resumed", 4)]:
        run_ocd("train", "--config=demo", f"--workdir={workdir}", f"--config.steps={steps}", *flags)
    uninterrupted, resumed = (
        ocd.load(tmp_path / name, trust_code=True) for name in ("uninterrupted", "resumed")
    )
    jax.tree.map(np.testing.assert_array_equal, uninterrupted.params, resumed.params)
    scores = json.loads(run_ocd("evaluate", "resumed", "--trust_code", "--json"))
    assert scores["fg_ari"] == pytest.approx(
        read_metrics(uninterrupted.run)[-1]["val/fg_ari"], abs=0.01
    )
    run_ocd("segment", "resumed", ROOT / "docs/editing/a.png", "--trust_code", "--out=output")
    assert (tmp_path / "output/masks/a.png").exists()


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python_version", ["3.14", "3.13"])
def test_installed_package_runs_commands(python_version, source, tmp_path, request):
    run = partial(subprocess.run, check=True, cwd=tmp_path, env=get_user_environment())
    bin_directory = create_venv(tmp_path / "venv", python_version, ["pip"])
    requirement = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    run([bin_directory / "pip", "install", "--quiet", "--no-compile", requirement])
    assert not any(tmp_path.glob("venv/lib/*/site-packages/torch"))
    assert not any(tmp_path.glob("venv/lib/*/site-packages/tensorflow"))

    program = bin_directory / "ocd"
    image = ROOT / "docs/editing/a.png"
    assert ocd.__version__ in run([program, "--version"], capture_output=True, text=True).stdout
    run([program, "train", "--config=demo", "--config.steps=20", "--workdir=run"])
    coco_directory = write_coco(tmp_path / "coco")
    run([program, "evaluate", "run", "--dataset=coco", f"--data={coco_directory}"])
    run([program, "segment", "run", image, "--out=output"])
    run([program, "edit", "run", image, "--emphasise=100,62", "--out=output/edited.png"])
    run([program, "export", "run", "--out=output/export"])
    written_names = {path.name for path in (tmp_path / "output").rglob("*")}
    assert written_names > {"a.png", "edited.png", "model.safetensors", "README.md"}
