"""CODA's objective: registers, dropout, the contrastive term, and the trainable parameters."""

import copy
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest
import torch
from flax.traverse_util import flatten_dict
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from scipy.stats import ks_2samp
from support import (
    compute_relative_error,
    make_coda_config,
    make_coda_demo_config,
    make_tiny_config,
    perturb_params,
    sample_normal,
)
from transformers import get_constant_schedule_with_warmup

from ocd.config.loading import load_preset
from ocd.method.factory import Networks, build_method
from ocd.method.losses.contrastive import make_hard_negatives
from ocd.method.pretrained import load_components
from ocd.models.backbones.vit import ViT
from ocd.training.optimizer import make_optimizer
from ocd.weights import slot_attention
from ocd.weights.names import convert_to_torch

KEY = jax.random.key(0)


def make_loss_inputs(config):
    components = load_components(config)
    method = components.method
    trainable = perturb_params(jax.jit(method.init)(KEY, components.finetuned))
    batch = {"image": np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)}
    random_inputs = replace(
        jax.jit(method.sample_random_inputs)(KEY, np.arange(4)), dropped=np.arange(4) == 1
    )
    return method, trainable, components.pretrained, batch, random_inputs


def compute_max_abs(tree):
    return max(np.abs(leaf).max() for leaf in jax.tree.leaves(tree))


def compute_contrastive_gradient(config):
    method, trainable, *rest = make_loss_inputs(config)
    return jax.jit(jax.grad(lambda p: method.compute_loss(p, *rest)[1]["error_negative"]))(
        trainable
    )


@pytest.mark.parametrize("denoiser", ["stable_diffusion", "cross_attention_dit", "codit"])
def test_contrastive_term_trains_slots_but_not_denoiser(denoiser, tiny_base, tiny_dinov2):
    config = {
        "stable_diffusion": make_coda_config(tiny_base, tiny_dinov2, ""),
        "cross_attention_dit": make_coda_demo_config(),
        "codit": make_tiny_config(),
    }[denoiser]
    config.contrastive.weight = 0.05
    grads = compute_contrastive_gradient(config)
    assert compute_max_abs(grads["denoiser"]) == 0 and compute_max_abs(grads["slots"]) > 1e-6


def test_contrastive_term_trains_denoiser_without_stop_gradient():
    config = make_coda_demo_config()
    stopped_grads = compute_contrastive_gradient(config)
    config.contrastive.stop_gradient = False
    unstopped_grads = compute_contrastive_gradient(config)
    assert compute_max_abs(unstopped_grads["denoiser"]) > 1e-3
    assert compute_relative_error(unstopped_grads["slots"], stopped_grads["slots"]) < 1e-5


def test_compute_loss_skips_negative_pass_before_start_or_at_zero_weight():
    def count_matmuls(weight, contrast):
        config = make_coda_demo_config()
        config.contrastive.weight = weight
        method, *arguments = make_loss_inputs(config)
        program = jax.make_jaxpr(partial(method.compute_loss, contrast=contrast))(*arguments)
        return str(program).count("dot_general")

    assert count_matmuls(0.0, True) == count_matmuls(0.05, False) < count_matmuls(0.05, True)


@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 99))
def test_hard_negatives_take_swapped_slots_from_paired_image(pairs, count, seed):
    slots, swapped = (
        sample_normal(2 * pairs, count, 3),
        sample_normal(2 * pairs, count, seed=seed) > 0,
    )
    negatives = np.asarray(make_hard_negatives(slots, swapped))
    for image, slot in np.ndindex(swapped.shape):
        source = image ^ 1 if swapped[image, slot] else image
        assert np.array_equal(negatives[image, slot], slots[source, slot])


def test_random_inputs_share_only_slot_noise_and_follow_config_rates():
    config = make_coda_demo_config()
    config.conditioning_dropout, config.contrastive.swap = 0.1, 0.25
    random_inputs = jax.device_get(
        jax.jit(load_components(config).method.sample_random_inputs)(KEY, np.arange(4000))
    )
    np.testing.assert_array_equal(random_inputs.slot_noise[::2], random_inputs.slot_noise[1::2])
    assert len(np.unique(random_inputs.slot_noise, axis=0)) == 2000
    assert (random_inputs.dropped.mean(), random_inputs.swapped.mean()) == pytest.approx(
        (0.1, 0.25), abs=0.015
    )
    noise, vae_noise = (x[:, 0, 0, 0] for x in (random_inputs.noise, random_inputs.vae_noise))
    streams = [
        random_inputs.slot_noise[:, 0, 0],
        random_inputs.t,
        noise,
        vae_noise,
        random_inputs.dropped,
        random_inputs.swapped[:, 0],
    ]
    streams += [np.roll(stream, 1) for stream in streams[1:]]
    assert np.abs(np.corrcoef(streams) - np.eye(len(streams))).max() < 0.06


@pytest.mark.parametrize("kind, tokens", [("none", 3), ("learned", 4)])
def test_conditioning_dropout_replaces_slots_with_unconditional_tokens(kind, tokens):
    config = make_coda_demo_config()
    config.registers.update(kind=kind, count=4 * (kind == "learned"))
    method, trainable, frozen, _, random_inputs = make_loss_inputs(config)
    assert trainable["registers"].shape == (1, tokens, 8)

    @jax.jit
    def compute_errors(slots, registers):
        params = trainable | {"registers": registers}
        return method.run_denoiser(
            params, frozen, sample_normal(4, 16, 16, 3), slots, random_inputs
        ).error

    slots, registers = sample_normal(4, 3, 8), trainable["registers"]
    before = compute_errors(slots, registers)
    np.testing.assert_array_equal(
        compute_errors(-slots, registers) != before, ~random_inputs.dropped
    )
    attends_to_tokens = random_inputs.dropped | (kind == "learned")
    np.testing.assert_array_equal(compute_errors(slots, -registers) != before, attends_to_tokens)


def test_finetuning_trains_only_cross_attention_key_value_and_output(tiny_base, tiny_dinov2):
    config = make_coda_config(tiny_base, tiny_dinov2, "")
    components = load_components(config)
    trainable = jax.eval_shape(components.method.init, KEY, components.finetuned)
    trained, frozen_params = (
        flatten_dict(t["denoiser"]) for t in (trainable, components.pretrained)
    )
    assert set(trainable) == {"slots", "denoiser"} and not trained.keys() & frozen_params.keys()
    assert {path[2:4] for path in trained} == {("attn2", n) for n in ("to_k", "to_v", "to_out.0")}
    assert {path[3] for path in frozen_params if "attn2" in path} == {"to_q"}

    config.denoiser.finetune = False
    components = load_components(config)
    assert set(jax.eval_shape(components.method.init, KEY, components.finetuned)) == {"slots"}
    assert (
        flatten_dict(components.pretrained["denoiser"]).keys() == (trained | frozen_params).keys()
    )


def test_initial_params_match_pytorch_distributions():
    config = load_preset("coda_demo")[1]
    config.backbone.update(name="dinov2", size=14)
    config.slots.update(size=256, hidden=512, out_size=384, start="gaussian", init="random")
    method = build_method(config, Networks(ViT(128, 1, 1)))
    params = jax.jit(method.init)(KEY)
    actual = convert_to_torch(
        slot_attention.make_name_table(method.encoder.slot_attention.start), params["slots"]
    )

    torch.manual_seed(0)
    nn = torch.nn
    layers = {"pos.projection": nn.Conv2d(4, 128, 1), "gru": nn.GRUCell(256, 256)}
    sizes = {"in_mlp.0": (128, 128), "in_mlp.2": (128, 128), "mlp.0": (256, 512)}
    sizes |= {"mlp.2": (512, 256), "out_linear": (256, 384), "project_q": (256, 256)}
    sizes |= {"project_k": (128, 256), "project_v": (128, 256)}
    layers |= {name: nn.Linear(*size, bias="project" not in name) for name, size in sizes.items()}
    norms = {"in_layer_norm": 128, "norm_inputs": 128}
    norms |= dict.fromkeys(["norm_slots", "norm_mlp", "out_layer_norm"], 256)
    layers |= {name: nn.LayerNorm(size) for name, size in norms.items()}
    expected_tensors = {
        f"{n}.{k}": v for n, layer in layers.items() for k, v in layer.state_dict().items()
    }
    shapes = {"slot_mu": (1, 1, 256), "slot_log_sigma": (1, 1, 256), "registers": (1, 4, 384)}
    expected_tensors |= {
        name: nn.init.xavier_uniform_(torch.empty(shape)) for name, shape in shapes.items()
    }

    actual["registers"] = np.asarray(params["registers"])
    assert {k: v.shape for k, v in actual.items()} == {
        k: tuple(v.shape) for k, v in expected_tensors.items()
    }
    for name in actual:
        a, b = actual[name].ravel(), expected_tensors[name].numpy().ravel()
        assert ks_2samp(a, b).pvalue > 1e-4, name
        assert np.abs(a).max() == pytest.approx(np.abs(b).max(), rel=0.05), name


def test_optimizer_matches_pytorch_adamw_with_clipping_and_warmup():
    config = load_preset("coda_voc")[1].optimizer
    config.warmup_steps = 4
    # Small weights, so that float32 resolves steps of 2e-5; and large ones, to show the decay.
    initial_params = {
        "slots": 1e-3 * sample_normal(50),
        "registers": 1e-3 * sample_normal(3),
        "denoiser": 1e-3 * sample_normal(7),
    }
    initial_params["denoiser"][0] = 8.0
    params, tensors = (
        copy.copy(initial_params),
        {k: torch.tensor(v) for k, v in initial_params.items()},
    )
    optimizer, torch_optimizer = (
        make_optimizer(config),
        torch.optim.AdamW(tensors.values(), lr=2e-5),
    )
    state, schedule = optimizer.init(params), get_constant_schedule_with_warmup(torch_optimizer, 4)
    for step, scale in enumerate([0.01, 3, 0.1, 20, 0.02, 1, 0.05, 9, 0.01, 2]):
        grads = {k: scale * sample_normal(len(v), seed=step) for k, v in params.items()}
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[name])
        torch.nn.utils.clip_grad_norm_(tensors.values(), 1.0)
        torch_optimizer.step()
        schedule.step()
    for name, tensor in tensors.items():
        assert np.abs(tensor.numpy() - initial_params[name]).max() > 1e-5
        np.testing.assert_allclose(params[name], tensor.numpy(), rtol=4e-7, atol=3e-9)


@pytest.mark.parametrize(
    "denoiser", [pytest.param("stable_diffusion", marks=pytest.mark.slow), "cross_attention_dit"]
)
def test_subsampled_contrastive_gradient_is_unbiased(denoiser, tiny_base, tiny_dinov2):
    is_sd = denoiser == "stable_diffusion"
    config = make_coda_config(tiny_base, tiny_dinov2, "") if is_sd else make_coda_demo_config()
    config.contrastive.weight = 0.5
    full_method, trainable, frozen, batch, random_inputs = make_loss_inputs(config)
    subsampled_method = replace(full_method, contrastive=replace(full_method.contrastive, one_in=4))
    batch, random_inputs = jax.tree.map(
        lambda x: np.concatenate([x, x[::-1]]), (batch, random_inputs)
    )

    @partial(jax.jit, static_argnums=0)
    def compute_gradient(method, column):
        column_inputs = replace(random_inputs, column=column)
        grads, metrics = jax.grad(method.compute_loss, has_aux=True)(
            trainable, frozen, batch, column_inputs
        )
        return ravel_pytree(grads["slots"])[0], ravel_pytree(grads)[0], metrics["delta"]

    *grads, deltas = zip(
        *(compute_gradient(subsampled_method, np.full(8, column)) for column in range(4)),
        strict=True,
    )
    *full_grads, delta = compute_gradient(full_method, None)
    for column_grads, expected in zip(grads, full_grads, strict=True):
        assert compute_relative_error(np.mean(column_grads, axis=0), expected) < 1e-5
        assert compute_relative_error(column_grads[0], expected) > 1e-4
    assert np.mean(deltas) == pytest.approx(float(delta), abs=1e-6)

    columns = jax.vmap(
        lambda key: subsampled_method.sample_random_inputs(key, np.arange(8)).column
    )(jax.random.split(KEY, 400))
    assert (columns == columns[:, :1]).all() and np.bincount(columns[:, 0], minlength=4).min() > 70
