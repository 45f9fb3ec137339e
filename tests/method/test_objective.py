import jax
import numpy as np
import pytest
from support import make_image, make_tiny_config

from ocd.method.pretrained import load_components


def test_compute_loss_adds_weighted_term_and_logs_it_unweighted():
    config = make_tiny_config()
    config.denoiser.update(name="my_lab:BroadcastDecoder", unconditional=False)
    config.slots.name = "my_lab:SoftKMeans"
    term = {"name": "my_lab:compute_norm_loss", "weight": 0.25, "kwargs": {"power": 3}}
    config.losses = {"norm": term}
    method = load_components(config).method
    images = np.stack([make_image(seed, 16, 16) for seed in range(2)])

    @jax.jit
    def run_model(key):
        arguments = method.init(key), {}, {"image": images}
        arguments += (method.sample_random_inputs(key, np.arange(2)),)
        return method.compute_loss(*arguments), method.compute_outputs(*arguments, False)

    (loss, metrics), outputs = jax.device_get(run_model(jax.random.key(0)))
    error = np.mean((outputs.prediction - (images / 127.5 - 1)) ** 2)
    norm = np.mean(np.abs(outputs.slots) ** 3)
    total = error + 0.25 * norm
    expected = {"loss": total, "error": error, "loss/reconstruction": error, "loss/norm": norm}
    assert metrics == pytest.approx(expected, rel=1e-5)
    assert loss == metrics["loss"]
