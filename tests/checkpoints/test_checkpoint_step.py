"""Loading an older checkpoint of a run, and a loaded model's `params` and `method`."""

import json
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, make_image, make_tiny_config, write_run

import ocd
from ocd import UserError
from ocd.checkpoints.loader import ModelLoader
from ocd.checkpoints.manager import CheckpointManager
from ocd.cli import main
from ocd.cli.parser import SUMMARIES, parse_arguments
from ocd.data.datasets import find_builder
from ocd.data.training_images import TrainingImages
from ocd.inference import concepts
from ocd.runtime.sharding import make_mesh


@pytest.fixture(scope="module")
def stepped_run(tmp_path_factory):
    """A run with checkpoints at steps 0, 3 and 6, whose weights are those of step 0 plus step."""
    run = write_run(make_tiny_config(), tmp_path_factory.mktemp("stepped_run"))
    loader = ModelLoader(run)
    initial = jax.device_get(loader.loaded_method.trainable)
    for step in (3, 6):
        trainable = jax.tree.map(partial(np.add, np.float32(step)), initial)
        CheckpointManager(run).write_checkpoint(
            step, {"trainable": trainable}, loader.source.origin, False
        )
    return run


@pytest.fixture
def run(stepped_run, tmp_path):
    return shutil.copytree(stepped_run, tmp_path / "run")


def test_load_with_step_reads_the_weights_of_that_step(stepped_run):
    model = ocd.load(stepped_run, step=3)
    initial = jax.device_get(ocd.load(stepped_run, step=0).params)
    expected = jax.tree.map(lambda weights: weights + 3, initial)
    assert model.step == 3
    jax.tree.map(np.testing.assert_array_equal, model.params, expected)


def test_load_accepts_step_zero(stepped_run):
    assert ModelLoader(stepped_run, step=0).step == 0


def test_missing_step_lists_existing_steps(stepped_run, capsys, tmp_path):
    assert main(["export", str(stepped_run), "--step=4", f"--out={tmp_path}/export"]) == 1
    assert "Choose one of: 0, 3, 6." in capsys.readouterr().err


def test_damaged_step_does_not_fall_back(run):
    (run / "checkpoints/3/trainable/_METADATA").write_text("{}")
    with pytest.raises(UserError, match="checkpoints/3 is damaged"):
        ocd.load(run, step=3)


@pytest.mark.parametrize("step", [-1, 3.0, "3", False])
def test_invalid_step_is_a_user_error(stepped_run, step):
    with pytest.raises(UserError, match="^step is"):
        ocd.load(stepped_run, step=step)


def test_export_rejects_step():
    with pytest.raises(UserError, match="not a run directory.*Leave out --step"):
        ocd.load(ROOT / "tests/stored_runs/export_1", step=2)


def test_every_model_command_takes_the_model_flags(capsys):
    usages = {}
    for command in SUMMARIES:
        with pytest.raises(SystemExit):
            parse_arguments([command, "--help"])
        usages[command] = capsys.readouterr().out.partition("\n\n")[0]
    model_usages = [usage for usage in usages.values() if "MODEL" in usage.split()]
    assert model_usages
    for usage in model_usages:
        assert all(flag in usage for flag in ("--step STEP", "--precision", "--trust_code"))


@pytest.mark.slow
def test_evaluations_of_two_steps_are_both_kept(run):
    for flags in ([], ["--step=3"]):
        assert main(["evaluate", str(run), "--images=2", "--overwrite", *flags]) == 0
    records = [json.loads(path.read_text()) for path in run.glob("evaluations/*.json")]
    assert sorted(record["protocol"]["step"] for record in records) == [3, 6]


@pytest.mark.parametrize("step, is_saved", [(3, False), (6, True)])
def test_only_the_latest_step_saves_its_concept_library(step, is_saved, run, monkeypatch):
    library = concepts.Concepts(np.array(step), *np.zeros((2, 1, 8)), np.zeros(1, int))
    monkeypatch.setattr(concepts, "build_concepts", lambda *args, **kwargs: library)
    loader = ModelLoader(run, step=step)
    loader.config.concepts.images = 1
    fingerprint = find_builder(loader.config.data, "train").compute_fingerprints()[0]
    loader.training_images = TrainingImages(fingerprint)
    concepts.load_concepts(loader, loader.config.data, make_mesh(1))
    assert (run / concepts.FILE).exists() == is_saved


def test_model_reads_the_denoiser_only_for_params(stepped_run):
    model = ocd.load(stepped_run)
    assert "loaded_method" not in vars(model._loader)
    assert set(model.params.trainable) == {"backbone", "slots", "denoiser", "unconditional"}


def test_model_method_accepts_model_params(stepped_run):
    model = ocd.load(stepped_run)
    images = np.stack([make_image(seed, 16, 16) for seed in range(2)])

    def compute_loss(key):
        inputs = model.method.sample_random_inputs(key, jnp.arange(len(images)))
        return model.method.compute_loss(*model.params, {"image": images}, inputs)[0]

    assert jax.eval_shape(compute_loss, jax.random.key(0)).shape == ()
