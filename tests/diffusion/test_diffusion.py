import jax
import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st
from support import make_tiny_config

from ocd.diffusion.objectives import add_noise, compute_target
from ocd.diffusion.schedules import (
    compute_alphas_cumprod,
    compute_log_snr,
    compute_timestep_probabilities,
)
from ocd.method.pretrained import load_components

DIFFUSERS_SCHEDULE_NAMES = {
    "linear": "linear",
    "scaled_linear": "scaled_linear",
    "cosine": "squaredcos_cap_v2",
}


@given(st.sampled_from(list(DIFFUSERS_SCHEDULE_NAMES)), st.integers(0, 1000))
def test_forward_process_and_targets_match_diffusers(schedule, seed):
    scheduler = DDPMScheduler(1000, 0.00085, 0.012, DIFFUSERS_SCHEDULE_NAMES[schedule])
    alphas_cumprod = compute_alphas_cumprod(schedule, 1000, 0.00085, 0.012)
    np.testing.assert_allclose(alphas_cumprod, scheduler.alphas_cumprod, rtol=1e-4)

    rng = np.random.default_rng(seed)
    (clean, noise), t = rng.standard_normal((2, 3, 2, 2, 4)), rng.integers(0, 1000, 3)
    tensors = [torch.tensor(x) for x in (clean, noise, t)]
    assert_close = np.testing.assert_allclose
    assert_close(
        add_noise(clean, noise, alphas_cumprod[t]), scheduler.add_noise(*tensors), atol=1e-4
    )
    assert_close(
        compute_target("v", clean, noise, alphas_cumprod[t]),
        scheduler.get_velocity(*tensors),
        atol=1e-4,
    )
    assert_close(compute_target("noise", clean, noise, alphas_cumprod[t]), noise)
    assert_close(compute_target("clean", clean, noise, alphas_cumprod[t]), clean)


@given(
    st.sampled_from(list(DIFFUSERS_SCHEDULE_NAMES)),
    st.floats(0, 1),
    st.floats(-30, 30),
    st.floats(0.1, 5),
)
def test_timestep_probabilities_keep_uniform_minimum(schedule, focus, mean, std):
    p = compute_timestep_probabilities(
        compute_alphas_cumprod(schedule, 1000, 0.00085, 0.012), focus, mean, std
    )
    assert p.sum() == pytest.approx(1)
    assert p.min() >= (1 - focus) / 1000 - 1e-12


def sample_timesteps(**diffusion):
    config = make_tiny_config()
    config.diffusion.update(diffusion)
    method = load_components(config).method
    return method, jax.jit(
        lambda: method.sample_random_inputs(jax.random.key(0), np.arange(20_000)).t
    )()


def test_focused_timesteps_have_requested_log_snr():
    method, t = sample_timesteps(focus=1.0, focus_mean=-3.0, focus_std=1.5)
    log_snr = compute_log_snr(method.alphas_cumprod)[t]
    assert (log_snr.mean(), log_snr.std()) == pytest.approx((-3, 1.5), abs=0.05)


def test_unfocused_timesteps_are_uniform():
    _, t = sample_timesteps(focus=0.0, steps=5)
    np.testing.assert_allclose(np.bincount(t) / len(t), [0.2] * 5, atol=0.015)
