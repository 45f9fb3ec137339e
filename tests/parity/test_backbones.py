"""The ViTs and their choices of features, against transformers, in JAX and in `ocd.pytorch`."""

import jax
import numpy as np
import pytest
import torch
import transformers
from support import compute_relative_error, sample_normal
from torch.nn import functional as F

from ocd import UserError
from ocd.method.components import get_field_values
from ocd.models.backbones.vit import IMAGENET_MEAN, IMAGENET_STD
from ocd.models.layers import apply_params
from ocd.pytorch.loading import load_frozen_backbone
from ocd.weights import hub, vit, vit_names

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
DINOV3 = SIZES | {"intermediate_size": 32, "num_register_tokens": 4}
CONFIGS = {
    "registers": ("dinov2_with_registers", SIZES | {"image_size": 20, "mlp_ratio": 2}),
    "dinov3": ("dinov3_vit", DINOV3),
    "gated": ("dinov3_vit", DINOV3 | {"use_gated_mlp": True, "hidden_act": "silu"}),
}


def write_random_model(name, directory):
    model_type, options = CONFIGS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return model


@torch.no_grad()
def compute_errors(model, source, features, height, width, select_features):
    """Returns the errors of the Flax ViT and its port. `select_features` gives the expectation."""
    images = sample_normal(2, height, width, 3).clip(-1, 1)
    pixels = torch.tensor(((images + 1) / 2 - IMAGENET_MEAN) / IMAGENET_STD).movedim(3, 1)
    keys = []
    for name, module in model.named_modules():
        if name.endswith("k_proj"):
            module.register_forward_hook(lambda _, inputs, output: keys.append(output))
    output = model(pixels, output_hidden_states=True)
    expected = select_features(output, keys)[:, 1 + model.config.num_register_tokens :].numpy()

    directory, origin = hub.locate_files(str(source), vit_names.FILES, "")
    network = vit.read_network(directory, np.float32, features)
    params = vit.read_params(directory / origin.weights, network)
    actual = jax.jit(apply_params, static_argnums=0)(network, params, images)
    assert actual.shape == (2, height // network.patch, width // network.patch, network.channels)
    sizes = get_field_values(network) | {"class": "ViT"}
    del sizes["dtype"], sizes["attention_implementation"]
    ported = load_frozen_backbone(sizes, str(source), vars(origin))(pixels).movedim(1, 3).numpy()
    return [compute_relative_error(x.reshape(expected.shape), expected) for x in (actual, ported)]


def select_final_tokens(output, keys):
    return output.last_hidden_state


@pytest.mark.parametrize("name", CONFIGS)
def test_vit_matches_transformers_on_non_square_images(tmp_path, name):
    model = write_random_model(name, tmp_path)
    assert max(compute_errors(model, tmp_path, "tokens", 12, 28, select_final_tokens)) < 1e-4


def concatenate_tokens_and_keys(output, keys):
    parts = output.last_hidden_state, keys[-1], keys[0]
    return torch.cat([F.normalize(part, dim=-1) * 16**0.5 for part in parts], dim=-1)


@pytest.mark.parametrize(
    "features, select_features",
    [
        ("tokens:2", lambda output, keys: output.hidden_states[2]),
        ("tokens,keys,keys:1", concatenate_tokens_and_keys),
    ],
)
def test_vit_features_match_transformers_activations(tmp_path, features, select_features):
    model = write_random_model("dinov3", tmp_path)
    assert max(compute_errors(model, tmp_path, features, 8, 8, select_features)) < 1e-4


@pytest.mark.parametrize("features", ["", "values", "keys:0", "tokens:4", "tokens,"])
def test_read_network_rejects_invalid_features(tmp_path, features):
    write_random_model("dinov3", tmp_path)
    with pytest.raises(UserError, match="backbone.features.*from 1 to 3"):
        vit.read_network(tmp_path, np.float32, features)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["small", "base"])
def test_pretrained_dinov2_with_registers_matches_transformers(size):
    source = f"facebook/dinov2-with-registers-{size}"
    model = transformers.AutoModel.from_pretrained(source)
    errors = compute_errors(model, source, "tokens", 140, 224, select_final_tokens)
    print(f"\n{source}: {errors}")
    assert max(errors) < 1e-4
