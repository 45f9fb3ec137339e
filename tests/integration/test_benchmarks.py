"""The benchmarks' workloads, on small networks."""

import math

import pytest
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import Dinov2Config, Dinov2Model

from benchmarks.speed import baseline, pytorch_networks, training_command
from benchmarks.speed.measure import Settings

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_networks(monkeypatch):
    width = pytorch_networks.CONTEXT_SIZE
    sizes = {"layers_per_block": 1, "norm_num_groups": 2}
    networks = {
        "make_unet": lambda: UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            block_out_channels=(8,),
            cross_attention_dim=width,
            **sizes,
        ),
        "make_vae": lambda: AutoencoderKL(
            down_block_types=4 * ("DownEncoderBlock2D",),
            up_block_types=4 * ("UpDecoderBlock2D",),
            block_out_channels=4 * (4,),
            **sizes,
        ),
        "make_dinov2": lambda: Dinov2Model(Dinov2Config(num_hidden_layers=1, image_size=70)),
    }
    for name, make_network in networks.items():
        monkeypatch.setattr(pytorch_networks, name, make_network)


def make_settings(workload):
    return Settings(workload, 4, 1, 64, "float32", remat=False, platform="cpu")


@pytest.mark.parametrize("workload", ["coda", "sampling", "segment"])
def test_pytorch_workload_returns_a_finite_result(workload, tmp_path):
    result = baseline.WORKLOADS[workload](make_settings(workload), tmp_path).run()
    assert 0 < result < math.inf


def test_measure_training_reports_the_logged_rate_and_loss(tmp_path, empty_cache):
    metrics = training_command.measure_training(make_settings("train"), tmp_path)
    assert metrics["images_per_second"] > 0 and 0.5 < metrics["result"] < 2
    assert (tmp_path / "run/checkpoints/2").is_dir()
