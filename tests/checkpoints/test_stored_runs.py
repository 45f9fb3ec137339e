"""Runs from earlier releases must load, reproduce their recorded slots, and resume."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, read_metrics

import ocd
import ocd.pytorch
from ocd.checkpoints.run_directory import FORMAT_VERSION
from ocd.weights.model_files import EXPORT_VERSION

STORED_RUNS_DIRECTORY = ROOT / "tests" / "stored_runs"
RUNS = sorted(path.parent for path in STORED_RUNS_DIRECTORY.glob("*/*/metrics.jsonl"))


def test_stored_runs_include_current_format():
    assert f"format_{FORMAT_VERSION}" in {run.parent.name for run in RUNS}


@pytest.mark.parametrize("stored_run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_stored_run_loads_and_resumes(stored_run, tmp_path):
    run = shutil.copytree(stored_run, tmp_path / "run")
    expected = json.loads((stored_run.parent / "expected.json").read_text())[stored_run.name]
    model = ocd.load(run, backbone=stored_run.parent / "backbone")
    scene = model.encode(stored_run.parent / "image.png")
    np.testing.assert_allclose(scene.slots, expected["slots"], atol=2e-3)

    model.config.steps += 2
    ocd.train(model.config, run)
    assert read_metrics(run)[-1]["loss"] == pytest.approx(expected["resumed_loss"], rel=1e-3)


def test_stored_export_reproduces_slots_in_jax_and_pytorch():
    expected = json.loads((STORED_RUNS_DIRECTORY / "format_1/expected.json").read_text())[
        "features"
    ]["slots"]
    export_directory, image = (
        STORED_RUNS_DIRECTORY / f"export_{EXPORT_VERSION}",
        STORED_RUNS_DIRECTORY / "format_1/image.png",
    )
    np.testing.assert_allclose(ocd.load(export_directory).encode(image).slots, expected, atol=2e-3)
    model = ocd.pytorch.load(export_directory)
    np.testing.assert_allclose(model(model.preprocess(image))[0][0].detach(), expected, atol=2e-3)
