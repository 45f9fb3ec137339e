"""CODA at the paper's size: a random UNet and text encoder, the real VAE and the real DINOv2-B.

Run with `-s` to print the measurements that docs/validation.md gives.
"""

import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from environments import get_user_environment
from huggingface_hub import hf_hub_download
from oracles import (
    compute_prompt_error,
    compute_unet_error,
    compute_vae_errors,
    normalize_for_imagenet,
    run_network,
    to_channels_first,
)
from support import (
    ROOT,
    compute_relative_error,
    load_sample_photo,
    read_metrics,
    run_ocd,
    write_base,
)
from transformers import Dinov2Model

from benchmarks.full_size import NETWORKS
from ocd.weights import hub, stable_diffusion, vit, vit_names

pytestmark = pytest.mark.slow
PRECISIONS = [jnp.float32, jnp.bfloat16]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    text = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    directory = write_base(tmp_path_factory.mktemp("base"), {"cross_attention_dim": 768}, text)
    (directory / "vae").mkdir()
    for name in ("config.json", "diffusion_pytorch_model.safetensors"):
        shutil.copy(hf_hub_download("stabilityai/sd-vae-ft-mse", name), directory / "vae")
    yield directory
    shutil.rmtree(directory)


def assert_error_within_tolerance(name, error, dtype, float32_tolerance, bfloat16_tolerance):
    print(f"\n{name}, {np.dtype(dtype).name}: {error:.2g}")
    assert error < (float32_tolerance if dtype == jnp.float32 else bfloat16_tolerance)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_unet_matches_diffusers(base, dtype):
    assert stable_diffusion.read_unet(base, jnp.float32) == NETWORKS.unet
    assert_error_within_tolerance("UNet", compute_unet_error(base, 64, dtype), dtype, 1e-4, 0.05)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_pretrained_vae_matches_diffusers(base, shared, dtype):
    assert stable_diffusion.read_vae(base / "vae", jnp.float32) == NETWORKS.vae
    errors = compute_vae_errors(base, load_sample_photo(shared, 512), dtype)
    for name, error in zip(("mean", "sample", "decoded"), errors, strict=True):
        assert_error_within_tolerance(f"VAE, {name}", error, dtype, 3e-4, 0.3)


def test_text_encoder_matches_transformers(base):
    assert_error_within_tolerance(
        "Text encoder", compute_prompt_error(base), jnp.float32, 1e-4, None
    )


@pytest.mark.parametrize("dtype", PRECISIONS)
@torch.no_grad()
def test_dinov2_base_matches_transformers_with_metas_positions(shared, dtype):
    directory, origin = hub.locate_files("facebook/dinov2-base", vit_names.FILES, "")
    model, images = Dinov2Model.from_pretrained(directory), load_sample_photo(shared, 448)
    class_position, table = model.embeddings.position_embeddings.split([1, 37**2], dim=1)
    table = to_channels_first(table.reshape(1, 37, 37, 768))
    table = torch.nn.functional.interpolate(table, scale_factor=32.1 / 37, mode="bicubic")
    positions = torch.cat([class_position, table.flatten(2).mT], dim=1)
    model.embeddings.interpolate_pos_encoding = lambda *_: positions
    # In float32, PyTorch has a rounding error of its own on a few tokens.
    expected = model.double()(normalize_for_imagenet(images).double()).last_hidden_state
    expected, model = expected[:, 1:].numpy(), model.float()

    network = vit.read_network(directory, dtype)
    assert network.clone(dtype=jnp.float32) == NETWORKS.vit
    actual = run_network(network, vit.read_params(directory / origin.weights, network), images)
    assert_error_within_tolerance(
        "DINOv2-B", compute_relative_error(actual, expected), dtype, 3e-4, 0.5
    )
    if dtype == jnp.float32:  # the largest error depends on the kernels' order of summation
        own_output = model(normalize_for_imagenet(images)).last_hidden_state[:, 1:].numpy()
        print(f"PyTorch's own: {compute_relative_error(own_output, expected):.2g}")
        errors = [np.linalg.norm(np.ravel(x) - expected.ravel()) for x in (actual, own_output)]
        print(f"in L2 norm, JAX's and PyTorch's: {np.array(errors) / np.linalg.norm(expected)}")
        assert errors[0] < 2e-5 * np.linalg.norm(expected)
    if dtype == jnp.bfloat16:  # the largest error is that of a few tokens, in PyTorch (0.3) too
        with torch.autocast("cpu", torch.bfloat16):
            autocast_output = model(normalize_for_imagenet(images)).last_hidden_state[:, 1:].numpy()
        errors = [np.linalg.norm(np.ravel(x) - expected.ravel()) for x in (actual, autocast_output)]
        print(f"in L2 norm, JAX's and PyTorch's: {np.array(errors) / np.linalg.norm(expected)}")
        assert errors[0] < 1.2 * errors[1]


@pytest.mark.parametrize("dataset", ["coco", "voc"])
def test_coda_preset_trains_checkpoints_and_resumes_in_16_gib(request, shared, tmp_path, dataset):
    jax.clear_caches()
    base = request.getfixturevalue("base") if dataset == "coco" else shared / "reference/coda/base"
    keys = [f"base={base}", f"data.dir={shared}/data/{dataset}", "batch_size=2", "log_every=1"]
    keys += ["contrastive.start=0", "eval_images=8"]
    command = ["train", f"--config=coda_{dataset}", f"--workdir={tmp_path}"]
    command += [f"--config.{key}" for key in keys]
    peaks = [run_ocd(*command, f"--config.steps={steps}")[1] for steps in (5, 6)]
    size = sum(p.stat().st_size for p in tmp_path.glob("checkpoints/5/**/*") if p.is_file())
    records = read_metrics(tmp_path)
    print(f"\n{dataset}: peaks of {peaks} MiB, a checkpoint of {size / 1e6:.0f} MB, {records[4]}")
    assert max(peaks) < 16 * 1024 and size < 600e6
    assert [record["step"] for record in records] == list(range(7))
    assert any(
        record["delta"] for record in records
    )  # VOC's sample is one image, so a pair can be equal


def test_benchmark_runs_ocd_and_eager_implementations():
    command = [sys.executable, "-m", "benchmarks", "--size=64", "--steps=1", "--json"]
    command += ["--parts", "coda", "scores"]
    environment = get_user_environment()  # simulated devices would each get part of the memory
    result = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True)
    coda, scores = json.loads(result.stdout)["parts"].values()
    assert set(coda) == {"ocd", "eager"}
    assert all(
        0.5 < measurement["result"] < 2 and measurement["peak_gib"] > 3.5
        for measurement in coda.values()
    )
    assert scores["ocd"]["result"] == pytest.approx(scores["eager"]["result"])
