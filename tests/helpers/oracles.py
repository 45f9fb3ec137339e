"""Relative errors of ocd's pretrained networks against diffusers and transformers."""

from functools import partial

import jax
import numpy as np
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from support import TEXT, UNET, VAE, compute_relative_error, sample_normal
from transformers import CLIPTextModel, CLIPTokenizer

from ocd.models.denoisers.context import Context
from ocd.models.layers import apply_params, cast_frozen_params
from ocd.weights import empty_prompt, stable_diffusion, vit


def to_channels_first(array):
    return torch.tensor(np.asarray(array)).permute(0, 3, 1, 2)


def to_channels_last(tensor):
    return tensor.permute(0, 2, 3, 1).numpy()


def normalize_for_imagenet(images):
    return to_channels_first(
        ((images + 1) / 2 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    ).float()


def run_network(network, params, *inputs, **options):
    params = cast_frozen_params(params, network.dtype)
    return jax.jit(partial(apply_params, network, **options))(params, *inputs)


@torch.no_grad()
def compute_unet_error(base, size, dtype=np.float32):
    unet = stable_diffusion.read_unet(base, dtype)
    noisy = sample_normal(2, size, size, 4)
    t = np.array([3, 981])
    tokens = sample_normal(2, 9, unet.context_size)
    key_mask = np.arange(9) >= [[0], [4]]
    expected = UNet2DConditionModel.from_pretrained(base / "unet")(
        to_channels_first(noisy),
        torch.tensor(t),
        torch.tensor(tokens),
        encoder_attention_mask=torch.tensor(key_mask),
    ).sample
    params = stable_diffusion.read_unet_params(base / UNET, unet)
    actual = run_network(unet, params, noisy, t, Context(tokens, key_mask)).prediction
    return compute_relative_error(actual, to_channels_last(expected))


@torch.no_grad()
def compute_vae_errors(base, images, dtype=np.float32):
    """Returns the errors of the posterior's mean, of a sample, and of the decoded sample."""
    vae = stable_diffusion.read_vae(base / "vae", dtype)
    model = AutoencoderKL.from_pretrained(base / "vae")
    params = stable_diffusion.read_vae_params(base / VAE, vae)
    posterior = model.encode(to_channels_first(images)).latent_dist
    noise = sample_normal(*to_channels_last(posterior.mean).shape)
    sample = posterior.mean + posterior.std * to_channels_first(noise)
    scaled = to_channels_last(sample) * model.config.scaling_factor

    moments = run_network(vae, params, images, method="encode")
    decoded = run_network(vae, params, scaled, method="decode")
    return [
        compute_relative_error(moments[..., :4], to_channels_last(posterior.mean)),
        compute_relative_error(vae.sample_posterior(moments, noise), scaled),
        compute_relative_error(decoded, to_channels_last(model.decode(sample).sample)),
    ]


@torch.no_grad()
def compute_prompt_error(base):
    tokenizer = CLIPTokenizer.from_pretrained(base / "tokenizer")
    tokens = tokenizer([""], padding="max_length", return_tensors="pt").input_ids
    expected = CLIPTextModel.from_pretrained(base / "text_encoder")(tokens)[0]
    assert expected.shape[1] == 77
    return compute_relative_error(empty_prompt.read_embedding(base, base / TEXT), expected.numpy())


@torch.no_grad()
def compute_dino_error(directory, model, images):
    network = vit.read_network(directory, np.float32)
    actual = run_network(network, vit.read_params(directory / "model.safetensors", network), images)
    tokens = model(normalize_for_imagenet(images), interpolate_pos_encoding=True).last_hidden_state
    return compute_relative_error(actual, tokens[:, 1:].numpy())
