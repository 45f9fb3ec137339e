"""CODiT at the paper's size, with the real VAE and the real DINO. `-s` prints the measurements."""

import math
import shutil

import numpy as np
import pytest
import torch
from oracles import compute_dino_error, normalize_for_imagenet, run_network
from PIL import Image
from safetensors.torch import load_file
from support import compute_relative_error, load_sample_photo, read_metrics, run_ocd
from transformers import ViTModel

from ocd.config.codit_recipe import DINO_SOURCE
from ocd.weights import hub, vit, vit_names

pytestmark = pytest.mark.slow
SYNTHETIC_PRESETS = ["clevrtex", "octscenes", "movi_c", "movi_e", "ffhq", "voc", "voc:dino"]
SYNTHETIC_PRESETS += [f"clevrtex:{variant}" for variant in ("unet", "dit_ca", "bo_qsa")]


def test_pretrained_vit_b_matches_transformers(shared, tmp_path):
    model = ViTModel.from_pretrained("google/vit-base-patch16-224")
    model.save_pretrained(tmp_path)
    error = compute_dino_error(tmp_path, model, load_sample_photo(shared, 224))
    print(f"\nViT-B/16: {error:.2g}")
    assert error < 1e-4


@torch.no_grad()
def test_pretrained_dino_matches_pytorch_transformer_layers(shared):
    directory = hub.locate_files(DINO_SOURCE, vit_names.FILES, "")[0]
    images = load_sample_photo(shared, 224)
    weights = load_file(directory / "model.safetensors")
    patches = weights["patch_embed.proj.weight"], weights["patch_embed.proj.bias"]
    x = torch.conv2d(normalize_for_imagenet(images), *patches, stride=16).flatten(2).mT
    x = torch.cat([weights["cls_token"], x], dim=1) + weights["pos_embed"]
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", 1e-6, True, True)
    names = {"self_attn.in_proj_": "attn.qkv.", "self_attn.out_proj.": "attn.proj."}
    names |= {
        "linear1.": "mlp.fc1.",
        "linear2.": "mlp.fc2.",
        "norm1.": "norm1.",
        "norm2.": "norm2.",
    }
    for block in range(12):
        pairs = [
            (torch_name + suffix, timm_name + suffix)
            for torch_name, timm_name in names.items()
            for suffix in ("weight", "bias")
        ]
        layer.load_state_dict(
            {torch_name: weights[f"blocks.{block}.{timm_name}"] for torch_name, timm_name in pairs}
        )
        x = layer(x)
    expected = torch.layer_norm(x, [768], weights["norm.weight"], weights["norm.bias"], 1e-6)

    network = vit.read_network(directory, np.float32)
    actual = run_network(network, vit.read_params(directory / "model.safetensors", network), images)
    error = compute_relative_error(actual, expected[:, 1:].numpy())
    print(f"\nDINO ViT-B/16: {error:.2g}")
    assert error < 1e-4


def train_one_step(preset, directory, *keys):
    flags = [f"--config.{key}" for key in ("steps=1", "batch_size=1", *keys)]
    peak_mib = run_ocd("train", f"--config=codit_{preset}", f"--workdir={directory}", *flags)[1]
    last_record = read_metrics(directory)[-1]
    seconds_per_image = 1 / last_record["images_per_second"]
    print(f"\n{preset}: {seconds_per_image:.1f} s per image, {peak_mib / 1024:.1f} GiB")
    assert (
        last_record["step"] == 1
        and 0.8 < last_record["loss"] < 1.5
        and 0 < last_record["gradient_norm"] < math.inf
    )


@pytest.mark.parametrize("preset", SYNTHETIC_PRESETS)
def test_codit_preset_trains_one_step_on_synthetic_images(preset, tmp_path):
    keys = ["data.name=synthetic", "data.train_scenes=8", "eval_every=0", "concepts.images=0"]
    train_one_step(preset, tmp_path, *keys)
    shutil.rmtree(tmp_path)  # each checkpoint takes 3 GB


@pytest.mark.parametrize("preset", ["coco", "coco:dino"])
def test_codit_coco_trains_on_coco_and_edits_a_photo(shared, tmp_path, preset):
    run = tmp_path / "run"
    train_one_step(preset, run, f"data.dir={shared}/data/coco", "eval_images=2")
    path = min((shared / "data/coco/val2017").glob("*.jpg"))
    output_path = tmp_path / "edited.png"
    run_ocd("edit", run, path, f"--out={output_path}", "--emphasise=background", "--steps=2")
    assert Image.open(output_path).size == Image.open(path).size
    shutil.rmtree(run)
