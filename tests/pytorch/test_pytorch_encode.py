import pytest
import torch
from support import (
    ROOT,
    compute_relative_error,
    make_image,
    make_photos_config,
    make_tiny_config,
    write_run,
)

import ocd
import ocd.pytorch


def export_config(config, directory):
    model = ocd.load(write_run(config, directory / "run"), trust_code=True)
    model.export(directory / "export")
    return model, directory / "export"


@pytest.fixture(scope="module")
def dinosaur(tiny_dinov2, tmp_path_factory):
    config = make_photos_config(tiny_dinov2, "photos", "dinosaur")
    config.backbone.features = "tokens,keys"
    return export_config(config, tmp_path_factory.mktemp("dinosaur"))


@torch.no_grad()
def test_pytorch_encode_matches_jax_with_slots_resolution_and_a_list(dinosaur):
    model, directory = dinosaur
    images = [make_image(0), make_image(1)]
    slots, masks = ocd.pytorch.load(directory).encode(images, slots=5, resolution=84)
    expected = model.encode(images, slots=5, resolution=84)
    assert compute_relative_error(slots.numpy(), expected.slots) < 1e-3  # features are float16
    assert compute_relative_error(masks.numpy(), expected.attention) < 1e-3


def test_pytorch_denoise_names_unported_decoder(dinosaur):
    with pytest.raises(ocd.UserError, match="mlp_decoder has no PyTorch port"):
        ocd.pytorch.load(dinosaur[1]).denoise(None, None, None)


def test_pytorch_load_names_unported_slot_module(tmp_path):
    config = make_tiny_config()
    config.slots.name = "my_lab:SoftKMeans"
    with pytest.raises(ocd.UserError, match="my_lab:SoftKMeans has no PyTorch port"):
        ocd.pytorch.load(export_config(config, tmp_path)[1])


def test_pytorch_encode_rejects_more_slots_than_a_stored_export_has_noise_for():
    model = ocd.pytorch.load(ROOT / "tests/stored_runs/export_1")
    assert model.encode(make_image(0), slots=2)[0].shape[1] == 2
    with pytest.raises(ocd.UserError, match="noise of 3 slots"):
        model.encode(make_image(0), slots=4)


@pytest.mark.parametrize(
    "backbone, start",
    [
        ("dinov2", "gaussian"),
        pytest.param("cnn", "learned", marks=pytest.mark.slow),
        pytest.param("unet", "clusters", marks=pytest.mark.slow),
        pytest.param("cnn", "random_walk", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_pytorch_encoder_passes_torch_export(dinosaur, tmp_path, backbone, start):
    directory = dinosaur[1]
    if backbone != "dinov2":
        config = make_tiny_config()
        config.backbone.update(name=backbone, patch=1, multipliers=(1, 2), depth=1, heads=2)
        config.slots.start = start
        directory = export_config(config, tmp_path)[1]
    model = ocd.pytorch.load(directory)
    example, images = (model.preprocess([make_image(i), make_image(i + 1)]) for i in (0, 2))
    program = torch.export.export(model, (example,))
    torch.testing.assert_close(program.module()(images), model(images))
