"""CODA's loss and gradients against a PyTorch implementation on diffusers, with random weights."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from oracles import to_channels_first
from support import compute_relative_error, make_coda_config, perturb_params, sample_normal
from torch.nn import functional
from transformers import CLIPTextModel, CLIPTokenizer

from ocd.method.pretrained import load_components
from ocd.weights import slot_attention
from ocd.weights.names import convert_to_torch, make_identity_name_table

CONTRASTIVE_WEIGHT = 0.5  # above the paper's, so that the term is a large part of each gradient
ITERATION_COUNT = 2
FINETUNED_NAME = re.compile(r"attn2\.to_(k|v|out)")
DROPPED = np.array([False, True, False, False])
SWAPPED = np.array([[1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 0, 0]], bool)
PARTNER_INDICES = [1, 0, 3, 2]


def run_torch_slot_attention(weights, features, slot_noise):
    """Returns the slots. `weights` has the tensor names of the CODA authors' checkpoints."""

    def apply_linear(name, x):
        return functional.linear(
            x, weights[f"{name}.weight"].flatten(1), weights.get(f"{name}.bias")
        )

    def apply_norm(name, x):
        return functional.layer_norm(
            x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"]
        )

    def apply_mlp(name, x):
        return apply_linear(f"{name}.2", apply_linear(f"{name}.0", x).relu())

    axes = [(torch.arange(size) + 0.5) / size for size in features.shape[1:3]]
    coordinates = torch.cartesian_prod(*axes)
    positions = apply_linear("pos.projection", torch.cat([coordinates, 1 - coordinates], dim=1))
    inputs = apply_norm("in_layer_norm", features.flatten(1, 2) + positions)
    inputs = apply_norm("norm_inputs", apply_mlp("in_mlp", inputs))
    keys = apply_linear("project_k", inputs)
    values = apply_linear("project_v", inputs)
    gru = [weights[f"gru.{name}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]

    slots = weights["slot_mu"] + weights["slot_log_sigma"].exp() * slot_noise
    for _ in range(ITERATION_COUNT):
        queries = apply_linear("project_q", apply_norm("norm_slots", slots))
        attention = (queries @ keys.mT / slots.shape[-1] ** 0.5).softmax(dim=1) + 1e-6
        updates = attention / attention.sum(dim=2, keepdim=True) @ values
        slots = torch.gru_cell(updates.flatten(0, 1), slots.flatten(0, 1), *gru).view_as(slots)
        slots = slots + apply_mlp("mlp", apply_norm("norm_mlp", slots))
    return apply_linear("out_linear", apply_norm("out_layer_norm", slots))


@torch.no_grad()
def encode_empty_prompt(base):
    tokenizer = CLIPTokenizer.from_pretrained(base / "tokenizer")
    tokens = tokenizer([""], padding="max_length", return_tensors="pt").input_ids
    return CLIPTextModel.from_pretrained(base / "text_encoder")(tokens).last_hidden_state[0]


@torch.no_grad()
def sample_torch_latents(base, images, vae_noise):
    vae = AutoencoderKL.from_pretrained(base / "vae")
    posterior = vae.encode(to_channels_first(images) / 127.5 - 1).latent_dist
    latents = posterior.mean + posterior.std * to_channels_first(vae_noise)
    return latents * vae.config.scaling_factor


def run_torch_step(base, slot_tensors, batch, random_inputs):
    """Returns the loss of the paper's equation 3, and its gradients by group and tensor name."""
    unet = UNet2DConditionModel.from_pretrained(base / "unet")
    for name, parameter in unet.named_parameters():
        parameter.requires_grad_(bool(FINETUNED_NAME.search(name)))
    finetuned = {name: x for name, x in unet.named_parameters() if x.requires_grad}
    slot_weights = {name: torch.tensor(x, requires_grad=True) for name, x in slot_tensors.items()}

    registers = encode_empty_prompt(base)
    noise = to_channels_first(random_inputs.noise)
    timesteps = torch.tensor(random_inputs.t).long()
    latents = sample_torch_latents(base, batch["image"], random_inputs.vae_noise)
    noisy = DDPMScheduler.from_pretrained(base / "scheduler").add_noise(latents, noise, timesteps)

    def compute_error(slots, dropped):
        """Runs the UNet on each image separately, so that dropout needs no attention mask."""
        predictions = []
        for index, is_dropped in enumerate(dropped):
            context = registers if is_dropped else torch.cat([slots[index], registers])
            predictions.append(unet(noisy[index, None], timesteps[index], context[None]).sample)
        return functional.mse_loss(torch.cat(predictions), noise)

    slots = run_torch_slot_attention(
        slot_weights, torch.tensor(batch["features"]), torch.tensor(random_inputs.slot_noise)
    )
    positive_error = compute_error(slots, DROPPED)
    positive_error.backward(retain_graph=True)

    unet.requires_grad_(False)  # the contrastive term's stop-gradient
    negatives = torch.where(torch.tensor(SWAPPED)[..., None], slots[PARTNER_INDICES], slots)
    contrastive_term = -CONTRASTIVE_WEIGHT * compute_error(negatives, np.zeros_like(DROPPED))
    contrastive_term.backward()

    gradients = {
        group: {name: x.grad.numpy() for name, x in weights.items()}
        for group, weights in {"slots": slot_weights, "denoiser": finetuned}.items()
    }
    return (positive_error + contrastive_term).item(), gradients


def test_coda_loss_and_gradients_match_pytorch(tiny_base, tiny_dinov2):
    config = make_coda_config(tiny_base, tiny_dinov2, "")
    config.contrastive.weight = CONTRASTIVE_WEIGHT
    config.slots.iterations = ITERATION_COUNT
    components = load_components(config)
    method = components.method
    key = jax.random.key(0)
    trainable = jax.jit(method.init)(key, components.finetuned)
    trainable["slots"] = perturb_params(trainable["slots"])  # so that no norm is the identity
    batch = {
        "image": np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8),
        "features": sample_normal(4, 2, 2, 32),  # as read from the feature cache
    }
    random_inputs = jax.device_get(jax.jit(method.sample_random_inputs)(key, np.arange(4)))
    random_inputs = replace(random_inputs, dropped=DROPPED, swapped=SWAPPED)

    compute_gradients = jax.jit(jax.value_and_grad(method.compute_loss, has_aux=True))
    (loss, metrics), gradients = compute_gradients(
        trainable, components.pretrained, batch, random_inputs
    )

    tables = {
        "slots": slot_attention.make_name_table("gaussian"),
        "denoiser": make_identity_name_table(trainable["denoiser"]),
    }
    slot_tensors = convert_to_torch(tables["slots"], trainable["slots"])
    expected_loss, expected_gradients = run_torch_step(
        tiny_base, slot_tensors, batch, random_inputs
    )
    assert float(loss) == float(metrics["loss"]) == pytest.approx(expected_loss, rel=1e-5)
    assert gradients.keys() == expected_gradients.keys()
    errors = {}
    for group, expected in expected_gradients.items():
        actual = convert_to_torch(tables[group], gradients[group])
        assert actual.keys() == expected.keys()
        if group == "slots":  # this bias shifts every slot's logit equally, so its gradient is 0
            assert np.abs(actual.pop("norm_slots.bias")).max() < 1e-8
        errors |= {name: compute_relative_error(actual[name], expected[name]) for name in actual}
    print(f"{len(errors)} gradients, largest relative error: {max(errors.values()):.2g}")
    assert not {name: error for name, error in errors.items() if not error < 1e-4}
