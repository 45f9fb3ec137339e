import json
import shutil

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from support import compute_relative_error, perturb_params, sample_normal
from transformers import Dinov2Model

from ocd import UserError
from ocd.config import default_config
from ocd.method.pretrained import load_components
from ocd.models.backbones.cnn import SmallCNN
from ocd.models.backbones.positions import resize_positions
from ocd.models.backbones.projection import fit_projection, project_features
from ocd.models.denoisers.codit import CompositionalDiT
from ocd.models.k_means_init import init_as_k_means
from ocd.models.slot_attention import SlotAttention
from ocd.weights import hub, slot_attention, vit, vit_names
from ocd.weights.names import convert_from_torch, convert_to_torch

KEY = jax.random.key(0)


def test_dinov2_small_matches_metas_code(reference):
    config = default_config()
    config.data.size = 128
    config.backbone.update(source="facebook/dinov2-small", size=112, storage="float32")
    components = load_components(config)
    features = jax.jit(components.method.encoder.compute_frozen_features)(
        components.pretrained, reference["images"]
    )
    assert compute_relative_error(features, reference["features"]) < 1e-4


def test_locate_files_accepts_local_copy_of_hub_model(tmp_path):
    directory, origin = hub.locate_files("facebook/dinov2-small", vit_names.FILES, "")
    assert len(origin.revision) == 40
    for file in vit_names.FILES:
        shutil.copy(directory / file.name, tmp_path)
    assert hub.locate_files(str(tmp_path), vit_names.FILES, "", origin) == (tmp_path, origin)


def test_slot_attention_matches_the_coda_authors_code(shared, reference):
    file = shared / "reference/coda/checkpoint/encoder/diffusion_pytorch_model.safetensors"
    tensors = {name.removeprefix("slot_attn."): x for name, x in load_file(file).items()}
    del tensors["null_embedding"], tensors["pos.pe"]
    network = SlotAttention(count=4, size=32, hidden=40, out_size=24)
    inputs = reference["features"], reference["slot_noise"]
    table = slot_attention.make_name_table(network.start)
    params = convert_from_torch(
        table, tensors, jax.eval_shape(network.init, KEY, *inputs)["params"], ""
    )

    encoded = jax.jit(network.apply)({"params": params}, *inputs)
    assert compute_relative_error(encoded.slots, reference["slots"]) < 1e-5
    attention = encoded.attention.reshape(4, 4, 64).transpose(0, 2, 1)
    assert compute_relative_error(attention, reference["attention"]) < 1e-5
    np.testing.assert_equal(convert_to_torch(table, params), tensors)


def test_dinov2_matches_transformers_at_its_native_size(tiny_dinov2):
    network = vit.read_network(tiny_dinov2, np.float32)
    images = np.tanh(sample_normal(2, 70, 70, 3))
    actual = jax.jit(network.apply)(
        {"params": vit.read_params(tiny_dinov2 / "model.safetensors", network)}, images
    )
    pixels = ((images + 1) / 2 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    model = Dinov2Model.from_pretrained(tiny_dinov2)
    expected = model(torch.tensor(pixels).float().permute(0, 3, 1, 2)).last_hidden_state[:, 1:]
    assert compute_relative_error(actual, expected.detach().numpy()) < 1e-5


@pytest.mark.parametrize("height, width", [(16, 16), (16, 21), (48, 16), (1, 2), (37, 40)])
def test_resize_positions_matches_pytorch(height, width):
    table = sample_normal(37, 37, 3)
    expected = torch.nn.functional.interpolate(
        torch.tensor(table).permute(2, 0, 1)[None],
        scale_factor=((height + 0.1) / 37, (width + 0.1) / 37),
        mode="bicubic",
    )[0].permute(1, 2, 0)
    assert (
        compute_relative_error(resize_positions(table, height, width, 0.1), expected.numpy()) < 1e-5
    )


@pytest.mark.parametrize(
    "name, value", [("layernorm.bias", None), ("extra", np.ones(1)), ("layernorm.bias", np.ones(3))]
)
def test_vit_read_params_names_invalid_tensor(tiny_dinov2, tmp_path, name, value):
    tensors = load_file(tiny_dinov2 / "model.safetensors") | {name: value}
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=name):
        vit.read_params(tmp_path / "model.safetensors", vit.read_network(tiny_dinov2, np.float32))


def test_vit_read_network_rejects_unsupported_option(tiny_dinov2, tmp_path):
    shutil.copytree(tiny_dinov2, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text()) | {"use_swiglu_ffn": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="use_swiglu_ffn"):
        vit.read_network(tmp_path, np.float32)


def test_bi_level_slot_attention_has_gradient_of_last_iteration():
    features, noise = sample_normal(2, 4, 4, 6), sample_normal(2, 3, 8)
    network = SlotAttention(3, 8, 8, 8, iterations=3, start="learned", bi_level=True)
    params = perturb_params(jax.jit(network.init)(KEY, features, noise))
    unrolled = network.clone(bi_level=False)

    def compute_loss(params, network, previous=None):
        return (network.apply(params, features, noise, previous).slots ** 2).sum()

    before_last = unrolled.clone(iterations=2).apply(params, features, noise).state
    expected, initial_slots_grad = jax.grad(compute_loss, (0, 2))(
        params, unrolled.clone(iterations=1), before_last
    )
    expected["params"]["mean"] = initial_slots_grad.sum(axis=0, keepdims=True)
    assert compute_relative_error(jax.grad(compute_loss)(params, network), expected) < 1e-5


@pytest.mark.parametrize("count", [2, 5])
def test_learned_initialization_gives_distinct_slots_for_any_count(count):
    network = SlotAttention(3, 8, 8, 8, start="learned")
    features = sample_normal(1, 4, 4, 6)
    params = jax.jit(network.init)(KEY, features, sample_normal(1, 3, 8))
    slots = jax.jit(network.apply)(params, features, sample_normal(1, count, 8)).slots[0]
    assert len(np.unique(slots, axis=0)) == count


@pytest.mark.parametrize("size", [2, 3, 5])
def test_small_cnn_is_pointwise_at_initialization(size):
    images, network = sample_normal(1, 6, 6, 3), SmallCNN(8, (size, 1))
    features, _ = network.init_with_output(KEY, images)
    separate, _ = SmallCNN(8, (1, 1)).init_with_output(KEY, images)
    np.testing.assert_allclose(features, separate, atol=1e-6)


def test_k_means_initialization_clusters_features_without_training():
    true_labels = np.random.default_rng(0).integers(0, 3, (1, 8, 8))
    centers = 3 * sample_normal(3, 32)
    features, noise = centers[true_labels] + sample_normal(1, 8, 8, 32), sample_normal(1, 3, 32)
    network = SlotAttention(3, 32, 8, 32)
    params = init_as_k_means(jax.jit(network.init)(KEY, features, noise)["params"])
    initial_slots = centers[None] / 3 + noise
    attention = jax.jit(network.apply)({"params": params}, features, noise, initial_slots).attention
    assert adjusted_rand_score(true_labels.ravel(), np.ravel(attention.argmax(axis=1))) == 1
    assert attention.max(axis=1).mean() > 0.95


@pytest.fixture(scope="module")
def denoise():
    network = CompositionalDiT(width=8, depth=2, heads=2, patch=2)
    noisy, t = sample_normal(2, 4, 6, 3), np.array([3, 700])
    params = perturb_params(jax.jit(network.init)(KEY, noisy, t, sample_normal(2, 3, 5)), 0.3)
    return jax.jit(lambda slots: network.apply(params, noisy, t, slots))


@given(st.integers(0, 1000))
def test_compositional_dit_mixes_slot_predictions_by_mask(denoise, seed):
    slots = sample_normal(2, 3, 5, seed=seed)
    mixed = denoise(slots)
    separate = np.stack([denoise(slots[:, [k]]).prediction for k in range(3)], axis=1)
    assert np.ptp(mixed.masks, axis=1).max() > 0.02
    np.testing.assert_allclose(mixed.masks.sum(axis=1), 1, atol=1e-5)
    assert (
        compute_relative_error(mixed.prediction, (mixed.masks[..., None] * separate).sum(axis=1))
        < 1e-5
    )


def test_projection_matches_scikit_learn_pca():
    x = sample_normal(300, 6) @ sample_normal(6, 6) + 5
    projection = fit_projection([x[:100].reshape(10, 10, 6), x[100:]], 3)
    expected = PCA(3).fit_transform(x)
    assert compute_relative_error(project_features(projection, x), expected / expected.std()) < 1e-4
