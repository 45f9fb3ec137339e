"""Inception and LPIPS through `ocd evaluate`, against torchmetrics. It needs the metrics extra.

The published weights are not downloaded: random weights replace them, with patched checksums.
"""

import hashlib

import numpy as np
import pytest
import torch
from support import make_tiny_config, write_run

import ocd
from ocd.data.sources import synthetic
from ocd.pytorch import perceptual

pytestmark = pytest.mark.slow


def test_evaluate_matches_torchmetrics_fid_kid_and_lpips(tmp_path, monkeypatch):
    fidelity = pytest.importorskip("torch_fidelity", reason="needs the metrics extra")
    import torchvision
    from torch_fidelity import feature_extractor_inceptionv3 as inception
    from torchmetrics import image as torchmetrics_image

    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        networks = {"INCEPTION_FILE": fidelity.FeatureExtractorInceptionV3("random", ["2048"])}
    for layer in networks["INCEPTION_FILE"].modules():
        if isinstance(layer, torch.nn.Conv2d):  # otherwise the activations vanish
            torch.nn.init.kaiming_normal_(layer.weight)
    networks["ALEXNET_FILE"] = torchvision.models.alexnet()
    (checkpoint_directory := tmp_path / "hub/checkpoints").mkdir(parents=True)
    paths = []
    for constant, network in networks.items():
        torch.save(
            network.state_dict(), path := checkpoint_directory / getattr(perceptual, constant)
        )
        paths.append(path)
        monkeypatch.setitem(
            perceptual.CHECKSUMS, path.name, hashlib.sha256(path.read_bytes()).hexdigest()[:8]
        )

    config = make_tiny_config()
    config.data.update(size=32, val_scenes=20)
    model = ocd.load(write_run(config, tmp_path / "run"))
    options = {"inception_weights": paths[0], "lpips_weights": paths[1], "steps": 2}
    metrics = model.evaluate(
        metrics="reconstruction,composed", networks="inception,lpips", **options
    )
    assert 1 <= metrics["composed_is"] <= metrics["composed_is_groups_of_10"]

    images = np.stack([synthetic.generate_scene("val", 32, index).image for index in range(20)])
    generated_images = model.generate(model.encode(images), seed=range(20), steps=2)
    real, fake = (torch.tensor(x).permute(0, 3, 1, 2) for x in (images, generated_images))
    monkeypatch.setattr(torch.hub, "_hub_dir", str(checkpoint_directory.parent))
    fid, kid = (
        torchmetrics_image.FrechetInceptionDistance(),
        torchmetrics_image.KernelInceptionDistance(subsets=1, subset_size=20),
    )
    for metric in (fid, kid):
        metric.inception.use_antialias = False  # torch-fidelity's resize, and TensorFlow's
        metric.update(real, real=True)
        metric.update(fake, real=False)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # for the oracle's old file format
    lpips = torchmetrics_image.LearnedPerceptualImagePatchSimilarity(normalize=True)(
        real / 255, fake / 255
    )
    expected = {"fid": float(fid.compute()), "kid": float(kid.compute()[0]), "lpips": float(lpips)}
    print(expected, {key: metrics[key] for key in expected})
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-3)
