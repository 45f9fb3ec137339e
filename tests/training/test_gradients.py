"""The gradient is independent of sharding, microbatching and feature caching."""

import jax
import numpy as np
import optax
import pytest
import torch
from jax.flatten_util import ravel_pytree
from support import (
    compute_relative_error,
    make_coda_config,
    make_coda_demo_config,
    make_photos_config,
    make_tiny_config,
    perturb_params,
)

from ocd.config import default_config
from ocd.config.loading import load_preset
from ocd.data.loader import load_batch
from ocd.method.pretrained import load_components
from ocd.runtime.sharding import make_mesh, shard_batch
from ocd.training.inputs import find_builders, open_inputs
from ocd.training.optimizer import make_learning_rate_schedule, make_optimizer
from ocd.training.step import TrainState, make_step

# Leaves the gradient in the optimizer's state, where a test can read it.
GRADIENT_RECORDER = optax.trace(decay=0)


def compute_gradient(config, devices=1, microbatches=1, cached=False):
    config.cache_limit_gb = float(cached)
    components = load_components(config)
    method = components.method
    mesh = make_mesh(devices)
    inputs = open_inputs(config, find_builders(config), components, remaining_steps=100)
    inputs.fill_caches()
    frozen = components.pretrained | inputs.fit_projection(method.encoder.pca_component_count)
    batch = load_batch(inputs.train, 0, config.batch_size, 3)
    assert ("features" in batch) == cached and mesh.size == devices

    trainable = perturb_params(jax.jit(method.init)(jax.random.key(0), components.finetuned))
    state = TrainState(np.int32(3), trainable, GRADIENT_RECORDER.init(trainable))
    step = make_step(
        method, GRADIENT_RECORDER, mesh, (state, frozen), jax.random.key(1), microbatches
    )
    state, metrics = step(state, frozen, shard_batch(mesh, batch))
    return jax.device_get(state.opt_state.trace | {"loss": metrics["loss"]})


def assert_gradients_close(actual, expected):
    for group in expected:
        assert compute_relative_error(actual[group], expected[group]) < 1e-5, group


@pytest.fixture(scope="module")
def pixel_gradient():
    return compute_gradient(make_tiny_config())


@pytest.fixture(scope="module")
def feature_gradient(tiny_dinov2, photos):
    return compute_gradient(make_photos_config(tiny_dinov2, photos))


@pytest.mark.parametrize("devices, microbatches", [(4, 1), (1, 4), (4, 2)])
def test_gradient_is_partition_invariant_with_trained_backbone(
    pixel_gradient, devices, microbatches
):
    assert set(pixel_gradient) == {"backbone", "slots", "denoiser", "unconditional", "loss"}
    assert_gradients_close(
        compute_gradient(make_tiny_config(), devices, microbatches), pixel_gradient
    )


@pytest.mark.parametrize(
    "devices, microbatches, cached", [(1, 1, True), (4, 1, False), (4, 2, False), (4, 2, True)]
)
def test_gradient_is_partition_invariant_with_frozen_backbone(
    feature_gradient, tiny_dinov2, photos, devices, microbatches, cached
):
    assert set(feature_gradient) == {"slots", "denoiser", "loss"}
    config = make_photos_config(tiny_dinov2, photos)
    assert_gradients_close(
        compute_gradient(config, devices, microbatches, cached), feature_gradient
    )


@pytest.fixture(scope="module")
def contrastive_gradient():
    return compute_gradient(make_contrastive_config())


def make_contrastive_config(remat=False):
    config = make_coda_demo_config()
    config.update(batch_size=16, conditioning_dropout=0.3, remat=remat)
    config.contrastive.weight = 0.5
    return config


@pytest.mark.parametrize(
    "devices, microbatches, remat", [(4, 1, False), (1, 8, True), (4, 2, False)]
)
def test_gradient_is_partition_invariant_with_contrastive_term(
    contrastive_gradient, devices, microbatches, remat
):
    assert set(contrastive_gradient) == {"backbone", "slots", "registers", "denoiser", "loss"}
    assert_gradients_close(
        compute_gradient(make_contrastive_config(remat), devices, microbatches),
        contrastive_gradient,
    )


@pytest.mark.slow
def test_gradient_is_partition_invariant_with_subsampled_negatives():
    config = make_contrastive_config()
    config.update(batch_size=32, contrastive={"one_in": 4})
    assert_gradients_close(
        compute_gradient(config, devices=4, microbatches=2), compute_gradient(config)
    )


def test_gradient_is_partition_invariant_with_stable_diffusion(tiny_base, tiny_dinov2, coco):
    config = make_coda_config(tiny_base, tiny_dinov2, coco)
    config.update(batch_size=16, remat=False)
    expected = compute_gradient(config)
    config.remat = True
    assert_gradients_close(
        compute_gradient(config, devices=4, microbatches=2, cached=True), expected
    )


def test_bfloat16_step_gives_float32_gradients_close_to_full_precision(pixel_gradient):
    config = make_tiny_config()
    config.precision = "bfloat16"
    mixed = compute_gradient(config)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(mixed)} == {"float32"}
    for group in mixed:
        actual, expected = (ravel_pytree(tree[group])[0] for tree in (mixed, pixel_gradient))
        assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected), group
    assert compute_relative_error(mixed, pixel_gradient) > 1e-5


@pytest.mark.slow
def test_gradient_is_partition_invariant_on_real_images(shared):
    config = load_preset("photos:codit")[1]
    config.update(eval_every=0, batch_size=8)
    config.data.update(dir=str(shared / "data/coco"), crops=1, flip=False)
    config.backbone.storage = "float32"  # a last-bit difference can change a float16 rounding
    expected = compute_gradient(config)
    assert_gradients_close(compute_gradient(config, cached=True), expected)
    assert_gradients_close(compute_gradient(config, devices=4, microbatches=2), expected)


def test_optimizer_matches_pytorch_adamw_with_per_group_rates():
    config = default_config().optimizer
    config.warmup_steps = 0
    config.learning_rate.update(slots=0.1, denoiser=0.003)
    rng = np.random.default_rng(0)
    params = {group: rng.standard_normal(4, np.float32) for group in ("slots", "denoiser")}
    tensors = {group: torch.tensor(value, requires_grad=True) for group, value in params.items()}
    torch_optimizer = torch.optim.AdamW(
        [{"params": [tensors[group]], "lr": config.learning_rate[group]} for group in params]
    )
    optimizer = make_optimizer(config)
    state = optimizer.init(params)
    for scale in (0.1, 5, 0.3, 20):
        grads = {group: scale * rng.standard_normal(4, np.float32) for group in params}
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        for group in tensors:
            tensors[group].grad = torch.tensor(grads[group])
        torch.nn.utils.clip_grad_norm_(tensors.values(), 1.0)
        torch_optimizer.step()
    assert (
        compute_relative_error(params, {g: x.detach().numpy() for g, x in tensors.items()}) < 1e-5
    )


def test_learning_rate_schedule_warms_up_and_decays_to_final_rate():
    config = default_config().optimizer
    config.update(warmup_steps=10, decay="cosine", decay_steps=110)
    rates = [
        float(make_learning_rate_schedule(config, 2.0)(step)) for step in (0, 5, 10, 60, 110, 500)
    ]
    assert rates == pytest.approx([0, 1, 2, 1.02, 0.04, 0.04], abs=1e-6)
