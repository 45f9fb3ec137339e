import runpy
import sys

import jax
import numpy as np
import pytest
from scipy.stats import entropy
from support import ROOT, make_tiny_config, sample_normal, write_photos, write_run

import ocd
from ocd.data.datasets import find_builder
from ocd.data.images import read_image, read_mask
from ocd.method.pretrained import load_components

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def test_each_example_has_under_60_lines():
    line_counts = [len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")]
    assert len(line_counts) == 4 and max(line_counts) < 60


def test_sinkhorn_example_gives_slots_equal_total_attention():
    config = make_tiny_config()
    name = "sinkhorn_slot_attention:SinkhornSlotAttention"
    config.slots.update(name=name, kwargs={"sinkhorn_iterations": 10})
    module = load_components(config).method.encoder.slot_attention
    inputs = sample_normal(2, 4, 6, 8), 3 * sample_normal(2, 3, 8)
    output, _ = jax.jit(module.init_with_output)(jax.random.key(0), *inputs)
    np.testing.assert_allclose(output.attention.sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(output.attention.sum(axis=(2, 3)), 4 * 6 / 3, rtol=1e-4)


def test_entropy_example_matches_scipy():
    config = ocd.preset(EXAMPLES / "entropy_loss.py")
    term = load_components(config).method.loss_terms["entropy"]
    attention = jax.nn.softmax(sample_normal(2, 3, 4, 4), axis=1)
    outputs = ocd.ModelOutputs(None, None, attention, None, None)
    assert term.compute_value(outputs) == pytest.approx(entropy(attention, axis=1).mean(), 1e-4)


def test_training_loop_example_lowers_the_loss(tmp_path, monkeypatch):
    config = make_tiny_config()
    config.denoiser.update(name="mlp_decoder", unconditional=False)
    run = write_run(config, tmp_path / "run")
    write_photos(tmp_path / "photos", 1)
    monkeypatch.setattr(sys, "argv", ["training_loop.py", str(run), str(tmp_path / "photos")])
    losses = runpy.run_path(str(EXAMPLES / "training_loop.py"), run_name="__main__")["losses"]
    assert np.mean(losses[-10:]) < 0.9 * np.mean(losses[:10])


def test_dataset_example_has_one_color_for_each_instance():
    data = make_tiny_config().data
    data.update(name="custom_dataset:load_examples", kwargs={"count": 2})
    record = find_builder(data, "val").make_example(1)
    image, instances = np.asarray(read_image(record["image"])), read_mask(record["instances"])
    color_counts = [len(np.unique(image[instances == index], axis=0)) for index in range(4)]
    assert color_counts == [1, 1, 1, 1]
