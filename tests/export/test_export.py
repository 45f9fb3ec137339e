"""`ocd export`, and its exports in PyTorch and as a MODEL."""

import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from oracles import to_channels_first, to_channels_last
from safetensors.numpy import load_file, save_file
from support import (
    compute_relative_error,
    make_coda_config,
    make_coda_demo_config,
    make_codit_config,
    make_image,
    make_photos_config,
    make_tiny_config,
    sample_normal,
    write_run,
)

import ocd
import ocd.pytorch
from ocd import UserError
from ocd.cli import main
from ocd.models.layers import apply_params

CASES = ["demo", "photos", "coda_demo", "codit", "codit:unet", "codit:dit_ca", "coda", "coda:tail"]


@pytest.fixture
def config_of(tiny_base, tiny_dinov2, coco):
    def make_config(case):
        name, _, variant = case.partition(":")
        if name == "codit":
            config = make_codit_config(tiny_base, variant)
            config.denoiser.multipliers = (1, 2)
        elif name == "coda":
            config = make_coda_config(tiny_base, tiny_dinov2, coco)
            config.registers.kind = "prompt_tail" if variant else "prompt"
        else:
            config = {"demo": make_tiny_config, "coda_demo": make_coda_demo_config}.get(name)
            config = config() if config else make_photos_config(tiny_dinov2, coco)
        return config

    return make_config


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_export_matches_run_in_pytorch_and_jax(config_of, case, tiny_base, tmp_path):
    model = ocd.load(write_run(config_of(case), tmp_path / "run"))
    model.export(tmp_path / "out")
    method, trainable, frozen = model._loader.loaded_method
    reloaded_params = ocd.load(tmp_path / "out", base=tiny_base)._loader.loaded_method.params
    np.testing.assert_equal(*jax.device_get([reloaded_params, (trainable, frozen)]))

    torch_model = ocd.pytorch.load(tmp_path / "out", base=tiny_base)
    image = make_image(0, 90, 50)
    scene = model.encode(image)
    slots, masks = torch_model.encode(torch_model.preprocess(image))
    assert compute_relative_error(slots[0].numpy(), scene.slots) < 1e-4
    assert compute_relative_error(masks[0].numpy(), scene.attention) < 1e-4

    noisy = sample_normal(3, *method.space.shape)
    t = np.array([3, 500, 999])
    slots = sample_normal(3, *scene.slots.shape)
    present = np.array([[1, 1, 1], [0, 1, 0], [0, 0, method.returns_masks]], bool)
    params, conditioning = method.prepare_conditioning(trainable, frozen, slots, present)
    jax_output = jax.jit(lambda *x: apply_params(method.denoiser, *x))(
        params, noisy, t, *conditioning
    )
    torch_output = torch_model.denoise(
        to_channels_first(noisy), *map(torch.tensor, (t, slots, present))
    )
    assert (
        compute_relative_error(to_channels_last(torch_output.prediction), jax_output.prediction)
        < 1e-4
    )
    assert (
        jax_output.masks is None
        or compute_relative_error(torch_output.masks.numpy(), jax_output.masks) < 1e-4
    )
    if case == "codit":
        pixels = np.asarray(make_image(1, 16, 16))
        latents = jax.jit(method.space.encode_images)(frozen, pixels[None])
        torch_output = torch_model.to_latents(torch_model.preprocess(pixels))
        assert compute_relative_error(to_channels_last(torch_output), latents) < 1e-4
        expected = jax.jit(method.space.decode_latents)(frozen, latents)
        assert (
            compute_relative_error(to_channels_last(torch_model.to_images(torch_output)), expected)
            < 1e-4
        )


def test_merged_unet_export_loads_in_diffusers_and_without_jax(config_of, tiny_base, tmp_path):
    from diffusers import UNet2DConditionModel

    run = write_run(config_of("coda"), tmp_path / "run")
    for flags in ([], ["--merged_unet"], []):
        assert main(["export", str(run), f"--out={tmp_path}/out", *flags]) == 0
    merged, base = (
        UNet2DConditionModel.from_pretrained(directory).state_dict()
        for directory in (tmp_path / "out/merged_unet", tiny_base / "unet")
    )
    exported_state = ocd.pytorch.load(tmp_path / "out", base=tiny_base).denoiser.state_dict()
    for name, tensor in merged.items():
        trained = any(f"attn2.to_{part}" in name for part in ("k", "v", "out"))
        assert tensor.equal(exported_state[name]) and tensor.equal(base[name]) != trained
    code = f"import sys, ocd.pytorch; ocd.pytorch.load('out', base='{tiny_base}'); "
    code += "sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_export_metadata_contains_no_data_path(feature_run, coco, tiny_dinov2, tmp_path):
    ocd.load(feature_run).export(tmp_path)
    texts = (tmp_path / "config.json").read_text() + (tmp_path / "README.md").read_text()
    assert "trained for 6 steps" in texts and str(coco.parent) not in texts
    assert ocd.load(tmp_path).evaluate(data=coco) == ocd.load(feature_run).evaluate()


def test_export_never_modifies_existing_files(pixel_run, tmp_path):
    model = ocd.load(pixel_run)
    output_directory = tmp_path / "out"
    for _ in range(2):
        model.export(output_directory)
    assert len({path.stat().st_mode for path in output_directory.rglob("[!.]*.*")}) == 1
    other = ocd.load(write_run(model.config, tmp_path / "other"))
    (card := shutil.copytree(output_directory, tmp_path / "edited") / "README.md").write_text(
        "mine"
    )
    edited = shutil.copytree(output_directory, tmp_path / "set") / "config.json"
    edited.write_text(edited.read_text().replace('"guidance": 1.0', '"guidance": 1.5'))
    (linked := tmp_path / "linked").mkdir()
    (linked / "encoder").symlink_to(output_directory / "encoder")
    (user_file := shutil.copytree(output_directory, tmp_path / "mine") / "notes.txt").write_text(
        "mine"
    )
    before = {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()}
    for exported, directory in [
        (other, output_directory),
        (model, user_file.parent),
        (model, other.run),
        (model, card.parent),
        (model, edited.parent),
        (model, linked),
    ]:
        with pytest.raises(UserError, match="Give another --out"):
            exported.export(directory)
    after = {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()}
    assert after == before

    content = json.loads((output_directory / "config.json").read_text()) | {"export_version": 2}
    (output_directory / "config.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match="newer ocd"):
        ocd.load(output_directory)


def test_load_rejects_unknown_export_tensor_by_name(pixel_run, tmp_path):
    ocd.load(pixel_run).export(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | {"stray.weight": np.zeros(1)}, path)
    for use in (
        lambda: ocd.load(tmp_path)._loader.loaded_method,
        lambda: ocd.pytorch.load(tmp_path),
    ):
        with pytest.raises(UserError, match="stray"):
            use()
