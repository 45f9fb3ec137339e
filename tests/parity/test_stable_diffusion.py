"""Stable Diffusion's three networks against diffusers and transformers, and their files."""

import json
import re
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from oracles import compute_prompt_error, compute_unet_error, compute_vae_errors
from safetensors.numpy import load_file, save_file
from support import (
    TEXT,
    UNET,
    VAE,
    VOCABULARY,
    compute_relative_error,
    edit_json,
    make_coda_config,
    sample_normal,
)
from transformers import CLIPTokenizer

from ocd import UserError
from ocd.method.pretrained import load_components
from ocd.weights import empty_prompt, stable_diffusion
from ocd.weights.names import convert_to_torch, make_identity_name_table


@pytest.fixture
def base(tiny_base, tmp_path):
    return shutil.copytree(tiny_base, tmp_path / "base")


@pytest.fixture
def weights(tiny_dinov2):
    def load_weights(base):
        components = load_components(make_coda_config(base, tiny_dinov2, ""))
        return jax.device_get(components.pretrained | {"finetuned": components.finetuned})

    return load_weights


def test_unet_matches_diffusers(tiny_base):
    assert compute_unet_error(tiny_base, size=24) < 1e-5  # 576 tokens, so attention runs in blocks


def test_vae_encoder_and_decoder_match_diffusers(tiny_base):
    assert max(compute_vae_errors(tiny_base, np.tanh(sample_normal(2, 12, 20, 3)))) < 1e-5


def test_empty_prompt_embedding_matches_transformers(tiny_base):
    assert compute_prompt_error(tiny_base) < 1e-5


def test_unet_name_table_round_trips(tiny_base):
    params = stable_diffusion.read_unet_params(
        tiny_base / UNET, stable_diffusion.read_unet(tiny_base, np.float32)
    )
    np.testing.assert_equal(
        convert_to_torch(make_identity_name_table(params), params), load_file(tiny_base / UNET)
    )


def write_legacy_tokenizer(directory, padding):
    shutil.rmtree(directory)
    directory.mkdir()
    start, end = ({"content": f"<|{w}oftext|>", "__type": "AddedToken"} for w in ("start", "end"))
    settings = {"bos_token": start, "eos_token": end, "pad_token": end["content"]}
    (directory / "tokenizer_config.json").write_text(
        json.dumps(settings | {"model_max_length": 77})
    )
    (directory / "special_tokens_map.json").write_text(json.dumps({"pad_token": padding}))
    (directory / "vocab.json").write_text(json.dumps(VOCABULARY))
    (directory / "merges.txt").write_text("#version: 0.2\n")


def test_legacy_file_layout_loads_same_weights(tiny_base, base, weights):
    legacy_key_pattern = (
        r"_class_name|act_fn|.*_block_types|.*channels|layers_per_block|norm_.*|.*attention.*_dim"
    )
    for path in (base / "unet/config.json", base / "vae/config.json"):
        config = json.loads(path.read_text())
        path.write_text(
            json.dumps({k: v for k, v in config.items() if re.fullmatch(legacy_key_pattern, k)})
        )
    assert stable_diffusion.read_vae(base / "vae", np.float32).scale == 0.18215
    legacy_names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    vae = {
        re.sub("|".join(legacy_names), lambda m: legacy_names[m[0]], k): v
        for k, v in load_file(base / VAE).items()
    }
    save_file(vae, base / VAE)
    text = {
        "text_model." + k.removeprefix("text_model."): v for k, v in load_file(base / TEXT).items()
    }
    save_file(text | {"text_model.embeddings.position_ids": np.arange(77)[None]}, base / TEXT)
    write_legacy_tokenizer(base / "tokenizer", "<|endoftext|>")
    np.testing.assert_equal(weights(base), weights(tiny_base))


@pytest.mark.parametrize("padding", ["<|endoftext|>", "!"])
def test_legacy_tokenizer_tokens_match_transformers(base, padding):
    write_legacy_tokenizer(base / "tokenizer", padding)
    expected = CLIPTokenizer.from_pretrained(base / "tokenizer")("", padding="max_length").input_ids
    assert empty_prompt.read_tokens(base, empty_prompt.read_network(base)).tolist() == expected


@pytest.mark.parametrize("dtype, suffix", [(np.float16, ".fp16"), (ml_dtypes.bfloat16, "")])
def test_16_bit_weights_load_as_float32(tiny_base, base, weights, dtype, suffix):
    for path in (base / name for name in (UNET, VAE, TEXT)):
        tensors = {name: x.astype(dtype) for name, x in load_file(path).items()}
        path.unlink()
        save_file(tensors, path.with_suffix(f"{suffix}.safetensors"))
    actual = weights(base)
    assert {x.dtype.name for x in jax.tree.leaves(actual)} == {"float32"}
    assert 0 < compute_relative_error(actual, weights(tiny_base)) < 0.02


@pytest.mark.parametrize("file", [UNET, VAE, TEXT])
@pytest.mark.parametrize("fault", ["lacks", "has unknown", "has shape"])
def test_load_components_names_invalid_tensor(base, weights, file, fault):
    tensors = load_file(base / file)
    name = "extra.weight" if fault == "has unknown" else max(tensors)
    tensors[name] = np.ones((1, 1), np.float32)
    if fault == "lacks":
        del tensors[name]
    save_file(tensors, base / file)
    with pytest.raises(UserError, match=fault) as raised:
        weights(base)
    assert name.removeprefix("text_model.") in str(raised.value) and file in str(raised.value)


@pytest.mark.parametrize(
    "file, key, value",
    [
        ("unet/config.json", "use_linear_projection", True),
        ("unet/config.json", "attention_head_dim", [2, 4]),
        ("unet/config.json", "flip_sin_to_cos", False),
        ("unet/config.json", "dropout", 0.1),
        ("unet/config.json", "down_block_types", ["AttnDownBlock2D", "DownBlock2D"]),
        ("unet/config.json", "an_option_of_the_future", "on"),
        ("vae/config.json", "shift_factor", 0.1),
        ("vae/config.json", "mid_block_add_attention", False),
        ("text_encoder/config.json", "hidden_act", "gelu"),
        ("scheduler/scheduler_config.json", "rescale_betas_zero_snr", True),
        ("scheduler/scheduler_config.json", "beta_schedule", "sigmoid"),
    ],
)
def test_load_components_rejects_unsupported_option(base, weights, file, key, value):
    edit_json(base / file, **{key: value})
    with pytest.raises(UserError, match=f"{file} has {key}="):
        weights(base)


def test_load_components_rejects_mismatched_schedule_and_suggests_flags(base, weights):
    edit_json(base / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    with pytest.raises(UserError, match=r"add --config.diffusion.prediction=v\.$"):
        weights(base)


def test_load_components_rejects_corrupt_or_pickled_weights(base, weights):
    (base / UNET).write_bytes((base / UNET).read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{UNET} is damaged"):
        weights(base)
    (base / UNET).unlink()
    torch.save({}, (base / UNET).with_suffix(".bin"))
    with pytest.raises(UserError, match=f"lacks {UNET}"):
        weights(base)
