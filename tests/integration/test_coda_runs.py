"""Whole runs of CODA, and the memory check before them."""

import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from support import (
    compute_relative_error,
    make_coda_config,
    make_coda_demo_config,
    make_image,
    read_metrics,
)

import ocd
from ocd import UserError
from ocd.config.loading import apply_override
from ocd.data.loader import load_batch
from ocd.method.pretrained import load_components
from ocd.training import compilation, memory
from ocd.training.inputs import find_builders
from ocd.training.trainer import prepare_run, run_training
from ocd.visualization import attention_grid


def make_resumable(config):
    config.update(steps=4, checkpoint_every=2, eval_every=4, log_every=1)
    return config


@pytest.fixture(scope="module")
def trainer(tmp_path_factory, tiny_base, tiny_dinov2, coco):
    """After a run whose base has since been moved."""
    directory = tmp_path_factory.mktemp("coda")
    config = make_resumable(
        make_coda_config(shutil.copytree(tiny_base, directory / "base"), tiny_dinov2, coco)
    )
    (directory / "run").mkdir()
    trainer = prepare_run(config, directory / "run", find_builders(config))
    run_training(trainer)
    shutil.rmtree(directory / "base")
    return trainer


def test_what_trains_moves_and_no_frozen_tensor_does(trainer, tiny_base, tiny_dinov2, coco):
    before = load_components(make_coda_config(tiny_base, tiny_dinov2, coco))
    assert set(trainer.frozen) == {"backbone", "registers", "vae", "denoiser"}
    np.testing.assert_equal(*jax.device_get((trainer.frozen, before.pretrained)))
    moves = jax.tree.map(
        compute_relative_error, trainer.state.trainable["denoiser"], before.finetuned
    )
    assert all(0 < move < 0.1 for move in jax.tree.leaves(moves))


def test_the_cache_holds_moments_so_that_each_step_samples_anew(trainer):
    batch, method = load_batch(trainer.inputs.train, 0, 2, 0), trainer.method
    assert set(batch) == {"features", "moments"} and batch["moments"].shape == (2, 8, 8, 8)
    random_inputs = [
        method.sample_random_inputs(jax.random.key(step), np.arange(2)) for step in (0, 1)
    ]
    first, second = (
        method.space.sample_latents({}, batch, None, d.vae_noise) for d in random_inputs
    )
    assert np.all(first != second)


def test_a_run_resumes_exactly_from_a_base_elsewhere(
    trainer, tiny_base, tiny_dinov2, coco, tmp_path
):
    run = shutil.copytree(trainer.workdir, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/4")
    config = make_resumable(make_coda_config(tiny_base, tiny_dinov2, coco))
    config.eval_every = 0
    ocd.train(config, run)
    actual, expected = (
        [record["loss"] for record in read_metrics(r)] for r in (run, trainer.workdir)
    )
    assert actual == expected and len(actual) == 5


def test_a_changed_base_is_refused(trainer, tiny_base, tiny_dinov2, coco, tmp_path):
    base = shutil.copytree(tiny_base, tmp_path / "base")
    tensors = load_file(path := base / "unet/diffusion_pytorch_model.safetensors")
    save_file(tensors | {"conv_in.bias": tensors["conv_in.bias"] + 1}, path)
    with pytest.raises(UserError, match="not those that this run was trained with"):
        ocd.train(make_resumable(make_coda_config(base, tiny_dinov2, coco)), trainer.workdir)


def test_a_run_segments_and_is_scored_without_its_base(trainer):
    model = ocd.load(trainer.workdir)
    assert model.encode(make_image(0)).slots.shape == (3, 12)  # the base's cross_attention_dim
    scores, logged = model.evaluate(), read_metrics(trainer.workdir)[-1]
    assert "generated_fg_ari" not in scores
    for key in ("fg_ari", "mbo_instance", "attention_entropy"):
        assert scores[key] == pytest.approx(logged[f"val/{key}"], abs=1e-3)


def test_the_report_has_the_gap_and_the_cross_attention(trainer):
    last = read_metrics(trainer.workdir)[-1]
    assert last["loss"] == pytest.approx(last["error"] - 0.03 * last["error_negative"])
    assert (
        last["val/delta"] == pytest.approx(last["val/error"] - last["val/error_other_slots"]) != 0
    )
    assert last["delta"] != 0 and 0.8 < last["val/register_mass"] < 1  # 77 of the 80 tokens
    step = (
        attention_grid.TILE + attention_grid.GAP
    )  # 3 slots, registers and the image; the encoder, 4 layers
    size = attention_grid.LEFT + 5 * step, attention_grid.TOP + 5 * step
    assert Image.open(trainer.workdir / "cross_attention.png").size == size
    report = (trainer.workdir / "report.html").read_text()
    assert 'alt="cross-attention weights"' in report and "Δ" in report and "Generated" not in report


def test_attention_grid_orders_maps_by_layer_and_slot():
    attention_weights = np.zeros((2, 3, 4, 4))
    attention_weights[:, 2], attention_weights[1, :, 3, 0] = (
        1,
        (0, 0.5, 0.5),
    )  # layer 2 gives slot 1 half of one corner
    grid = np.asarray(
        attention_grid.render_attention_grid(
            make_image(0), np.ones((2, 4, 4)) / 2, attention_weights
        )
    )
    step = attention_grid.TILE + attention_grid.GAP
    corners = grid[
        attention_grid.TOP + step + attention_grid.TILE - 1 :: step,
        attention_grid.LEFT : -step : step,
    ]
    black = [0, 0, 0]
    expected = [[black, black, [220] * 3], [black, attention_grid.PALETTE[1], [110] * 3]]
    np.testing.assert_array_equal(corners, expected)


@pytest.mark.slow
def test_a_frozen_unet_resumes_across_the_terms_start(tiny_base, tiny_dinov2, coco, tmp_path, log):
    config = make_coda_config(tiny_base, tiny_dinov2, coco, "coda_coco:co")
    config.update(steps=1, log_every=1, eval_every=0, remat=False)
    config.contrastive.start = 2
    ocd.train(config, tmp_path)
    assert "from step 3. Warning: this run ends before" in log.text
    assert re.search(r"trainable parameters: [\d,]+ \(registers 36, slots [\d,]+\)", log.text)
    assert re.search(r"the step needs \d\.\d+ GiB", log.text)

    config.steps = 3
    log.clear()
    ocd.train(config, tmp_path)
    assert ["delta" in record for record in read_metrics(tmp_path)] == [False, False, False, True]
    assert "from step 3" in log.text and "run ends before" not in log.text


def test_the_memory_check_is_of_the_step_with_the_term(tmp_path, monkeypatch):
    def make_step(*arguments):
        raise UserError(f"contrast={arguments[-1]}")

    monkeypatch.setattr(compilation, "make_step", make_step)
    with pytest.raises(UserError, match="contrast=True"):
        ocd.train(make_coda_demo_config(), tmp_path)


def test_running_out_of_memory_later_is_a_message(tmp_path, monkeypatch):
    def raise_error(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: allocating 9 bytes\nmany lines")

    monkeypatch.setattr("ocd.training.trainer.prepare_run", raise_error)
    with pytest.raises(UserError, match=r"9 bytes\).*microbatches"):
        ocd.train(make_coda_demo_config(), tmp_path)


@pytest.mark.slow
def test_a_step_that_will_not_fit_is_refused_with_flags_that_do(tmp_path, monkeypatch):
    config = make_coda_demo_config()
    config.update(batch_size=64, steps=1, eval_every=0)
    config.contrastive.start = 0
    config.denoiser.update(width=64, patch=1)
    monkeypatch.setattr(memory, "get_device_memory_bytes", lambda: 40e6)
    with pytest.raises(UserError, match="Out of memory") as raised:
        ocd.train(config, tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
    for key, text in re.findall(r"--config\.(\w+)=(\w+)", str(raised.value)):
        apply_override(config, key, text)
    assert config.microbatches > 1
    ocd.train(config, tmp_path)
    assert "delta" in read_metrics(tmp_path)[-1]
