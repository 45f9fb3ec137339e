"""Components from outside the package, through each command."""

import jax
import my_lab
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import make_image, make_tiny_config, read_metrics, write_run

import ocd
from ocd.method.pretrained import load_components
from ocd.training.inputs import find_builders, open_inputs

FROZEN_BACKBONE = {"name": "my_lab:FrozenBackbone", "kwargs": {"width": 8}}


def make_config():
    config = make_tiny_config()
    config.update(steps=4, checkpoint_every=2, eval_every=4)
    config.backbone.update(name="my_lab:PatchBackbone", kwargs={"width": 6, "patch": (2, 2)})
    config.slots.update(name="my_lab:SoftKMeans")
    config.denoiser.update(name="my_lab:BroadcastDecoder", unconditional=False)
    config.data.update(name="my_lab:load_examples", kwargs={"count": 12})
    config.losses = {"norm": {"name": "my_lab:compute_norm_loss", "kwargs": {"power": 2}}}
    config.optimizer.decay_steps = 4
    return config


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    ocd.train(make_config(), directory := tmp_path_factory.mktemp("run"))
    return directory


@pytest.fixture(scope="module")
def model(run):
    return ocd.load(run, trust_code=True)


def test_train_logs_and_charts_each_term(run):
    record = read_metrics(run)[-1]
    assert record["loss"] == pytest.approx(
        record["loss/reconstruction"] + record["loss/norm"], 1e-4
    )
    assert "Loss term, unweighted: norm" in (run / "report.html").read_text()


def test_train_resumes_bit_identically(model, tmp_path):
    config = make_config()
    for config.steps in (2, 4):
        ocd.train(config, tmp_path)
    resumed = ocd.load(tmp_path, trust_code=True)
    jax.tree.map(np.testing.assert_array_equal, resumed.params, model.params)


def test_evaluate_scores_attention_and_decoder_masks(run, model):
    scores = model.evaluate()
    record = read_metrics(run)[-1]
    for key in ("fg_ari", "generated_fg_ari"):
        assert scores[key] == pytest.approx(record[f"val/{key}"], abs=1e-3)


def test_encode_runs_the_named_modules(model):
    image = make_image(0, 48, 16)
    trainable = model.params.trainable
    pixels = np.asarray(image, np.float32)[None] / 127.5 - 1
    features = my_lab.PatchBackbone(6, (2, 2)).apply({"params": trainable["backbone"]}, pixels)
    noise = model.method.encoder.sample_shared_noise(0, 3)
    slots, _ = my_lab.SoftKMeans().apply({"params": trainable["slots"]}, features, noise)
    np.testing.assert_allclose(model.encode(image).slots, slots[0], atol=1e-5)


def test_generate_decodes_only_the_remaining_slots(model):
    scene = model.encode(make_image(0, 16, 16))
    variables = {"params": model.params.trainable["denoiser"]}
    output = my_lab.BroadcastDecoder((16, 16, 3)).apply(variables, scene.slots[None, 1:])
    expected = (output.prediction[0].clip(-1, 1) + 1) * 127.5
    np.testing.assert_allclose(model.generate(scene.without(0)), expected, atol=0.51)


def test_export_keeps_weights_and_names_unported_components(model, tmp_path):
    model.export(tmp_path)
    exported = ocd.load(tmp_path, trust_code=True)
    assert exported.config.data.kwargs == {}
    jax.tree.map(np.testing.assert_array_equal, exported.params, model.params)
    assert load_file(next(tmp_path.glob("encoder/*.safetensors")))["slot_attn.scale"].shape == ()
    card = (tmp_path / "README.md").read_text()
    assert "no PyTorch port" in card and "slots.name=my_lab:SoftKMeans" in card


@pytest.mark.parametrize(
    "name, overrides",
    [
        ("PooledDenoiser", {"denoiser": {"unconditional": True}}),
        ("ContextDenoiser", {"conditioning_dropout": 0.1}),
    ],
)
def test_generate_guides_denoiser_without_masks(tmp_path, name, overrides):
    config = make_config()
    config.backbone.update(name="my_lab:PixelBackbone", kwargs={})
    config.denoiser.name = f"my_lab:{name}"
    config.update(overrides)
    model = ocd.load(write_run(config, tmp_path), trust_code=True)
    scenes = [model.encode(make_image(seed, 16, 16)) for seed in (0, 1)]
    images = {
        guidance: [np.int16(model.generate(scene, steps=2, guidance=guidance)) for scene in scenes]
        for guidance in (0, 2)
    }
    assert np.abs(np.subtract(*images[0])).max() <= 1  # the slots have no effect
    assert np.abs(np.subtract(*images[2])).max() > 1


def test_load_rejects_changed_pretrained_weights(tmp_path, monkeypatch):
    config = make_config()
    config.backbone.update(FROZEN_BACKBONE)
    write_run(config, tmp_path)
    assert "backbone" not in ocd.load(tmp_path, trust_code=True).params.trainable
    params = my_lab.FrozenBackbone(8, seed=1).load_pretrained_params()
    monkeypatch.setattr(my_lab.FrozenBackbone, "load_pretrained_params", lambda self: params)
    with pytest.raises(ocd.UserError, match="FrozenBackbone returns other weights"):
        ocd.load(tmp_path, trust_code=True)


def test_export_holds_pretrained_weights(tmp_path, monkeypatch):
    config = make_config()
    config.backbone.update(FROZEN_BACKBONE)
    model = ocd.load(write_run(config, tmp_path / "run"), trust_code=True)
    model.export(tmp_path / "export")
    monkeypatch.setattr(my_lab.FrozenBackbone, "load_pretrained_params", None)
    exported = ocd.load(tmp_path / "export", trust_code=True)
    jax.tree.map(np.testing.assert_array_equal, exported.params, model.params)


def test_feature_cache_key_depends_on_backbone_constants(monkeypatch):
    def get_cache_directory(gain):
        gains = jax.numpy.linspace(1, gain, 64 * 8).reshape(8, 8, 8)
        monkeypatch.setattr(my_lab, "GAINS", gains)
        config = make_config()
        config.backbone.update(FROZEN_BACKBONE, size=32)
        inputs = open_inputs(config, find_builders(config), load_components(config), 100)
        return inputs.caches[0].directory

    assert get_cache_directory(2.0) == get_cache_directory(2.0) != get_cache_directory(3.0)
