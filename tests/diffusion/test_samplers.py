from dataclasses import replace

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import compute_relative_error, sample_normal

from ocd.config import default_config
from ocd.diffusion import guidance, objectives, schedules
from ocd.diffusion.samplers import (
    SAMPLERS,
    SchedulerOptions,
    compute_sampler_coefficients,
    run_sampler,
)
from ocd.training.optimizer import make_learning_rate_schedule

ALPHAS_CUMPROD = schedules.compute_alphas_cumprod("scaled_linear", 1000, 0.00085, 0.012)
DIFFUSERS_PREDICTION_TYPES = {"noise": "epsilon", "clean": "sample", "v": "v_prediction"}
SHAPE = (2, 3, 3, 2)
STABLE_DIFFUSION = SchedulerOptions("leading", 1, set_alpha_to_one=False)
SCHEDULER_OPTIONS = [
    STABLE_DIFFUSION,
    SchedulerOptions("leading"),
    SchedulerOptions("linspace"),
    SchedulerOptions("trailing"),
]


def make_diffusers_scheduler(sampler, prediction, spacing, steps):
    options = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    options |= vars(spacing) | {"prediction_type": DIFFUSERS_PREDICTION_TYPES[prediction]}
    class_prefix = {"ddpm": "DDPM", "ddim": "DDIM", "dpm_solver": "DPMSolverMultistep"}[sampler]
    if sampler == "dpm_solver":  # its thresholding, with the default limit of 1, is a plain clip
        options["thresholding"] = spacing.clip_sample
    result = getattr(diffusers, f"{class_prefix}Scheduler").from_config(options)
    result.set_timesteps(steps)
    return result


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    "prediction, spacing, steps",
    [
        ("noise", STABLE_DIFFUSION, 20),
        ("clean", SchedulerOptions(clip_sample=True), 25),
        ("noise", SchedulerOptions(clip_sample=True), 7),
        ("v", SchedulerOptions("linspace"), 7),
        ("noise", SchedulerOptions(), 1),
    ],
)
def test_sampler_matches_diffusers_at_each_step(sampler, prediction, spacing, steps):
    def predict_output(noisy, t):
        return 1.5 * jnp.sin(noisy + t / 300)

    if sampler == "ddim" and steps == 7:  # diffusers' DDIM is right only on a uniform grid
        spacing, steps = replace(spacing, timestep_spacing="trailing"), 8
    scheduler, generator = (
        make_diffusers_scheduler(sampler, prediction, spacing, steps),
        torch.Generator(),
    )
    trajectory, step_noise = (
        [torch.tensor(sample_normal(*SHAPE))],
        np.zeros((1000, *SHAPE), np.float32),
    )
    for t in scheduler.timesteps.tolist():
        step_noise[t] = torch.randn(SHAPE, generator=generator.manual_seed(t))
        predicted = torch.tensor(np.asarray(predict_output(trajectory[-1].numpy(), t)))
        step = scheduler.step(predicted, t, trajectory[-1], generator=generator.manual_seed(t))
        trajectory.append(step.prev_sample)

    recorded_latents = []

    def predict_noise(noisy, t):
        jax.debug.callback(lambda x: recorded_latents.append(np.array(x)), noisy, ordered=True)
        return predict_output(noisy, t)

    coefficients = compute_sampler_coefficients(sampler, ALPHAS_CUMPROD, steps, spacing)
    get_step_noise = jnp.asarray(step_noise).__getitem__
    last = np.asarray(
        run_sampler(
            predict_noise,
            prediction,
            spacing.clip_sample,
            coefficients,
            sample_normal(*SHAPE),
            get_step_noise,
        )
    )
    assert coefficients.t.tolist() == scheduler.timesteps.tolist()
    for actual, expected in zip([*recorded_latents, last], trajectory, strict=True):
        assert compute_relative_error(actual, expected.numpy()) < 1e-4


@given(st.sampled_from(list(SAMPLERS)), st.integers(1, 1000))
def test_sampler_coefficients_span_last_timestep_to_clean(sampler, steps):
    coefficients = compute_sampler_coefficients(
        sampler, schedules.compute_alphas_cumprod("cosine", 1000, 0, 0), steps, SchedulerOptions()
    )
    assert len(coefficients.t) == steps and coefficients.t[0] == 999 and coefficients.t[-1] >= 0
    assert all(np.isfinite(weights).all() for weights in coefficients.weights.values())
    last = {term: weights[-1] for term, weights in coefficients.weights.items() if weights[-1]}
    assert last == pytest.approx({"clean": 1})


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("spacing", SCHEDULER_OPTIONS)
def test_sampler_coefficients_start_near_pure_noise_for_every_step_count(sampler, spacing):
    for steps in range(1, 1001):
        t = compute_sampler_coefficients(sampler, ALPHAS_CUMPROD, steps, spacing).t
        assert ALPHAS_CUMPROD[t[0]] < 0.015, steps
        assert len(t) == steps and (np.diff(t) < 0).all() and t[-1] >= 0, steps


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("steps", [20, 25, 50, 100])
def test_sampler_coefficients_keep_diffusers_timesteps_at_paper_step_counts(sampler, steps):
    expected = make_diffusers_scheduler(
        sampler, "noise", STABLE_DIFFUSION, steps
    ).timesteps.tolist()
    assert (
        compute_sampler_coefficients(sampler, ALPHAS_CUMPROD, steps, STABLE_DIFFUSION).t.tolist()
        == expected
    )


@given(st.sampled_from(list(SAMPLERS)), st.sampled_from(SCHEDULER_OPTIONS), st.integers(1, 1000))
def test_sampler_step_reaches_noise_level_of_next_timestep(sampler, spacing, steps):
    """With a perfect denoiser, the latents follow the forward process's marginals."""
    coefficients = compute_sampler_coefficients(sampler, ALPHAS_CUMPROD, steps, spacing)
    weights, alpha, sigma = (
        coefficients.weights,
        np.sqrt(coefficients.alpha_cumprod),
        np.sqrt(1 - coefficients.alpha_cumprod),
    )
    signal = weights["noisy"] * alpha + weights["clean"] + weights["clean_before"]
    noise = np.hypot(weights["noisy"] * sigma + weights["noise"], weights["fresh_noise"])
    np.testing.assert_allclose(signal[:-1], alpha[1:], rtol=1e-6)
    np.testing.assert_allclose(noise[:-1], sigma[1:], rtol=1e-6)
    assert signal[-1] > 0.999


@given(st.sampled_from(list(DIFFUSERS_PREDICTION_TYPES)), st.floats(0.01, 0.99))
def test_predict_clean_and_noise_inverts_exact_target(prediction, level):
    clean, noise, alpha_cumprod = (
        sample_normal(*SHAPE),
        sample_normal(*SHAPE, seed=1),
        np.full(2, level),
    )
    target = objectives.compute_target(prediction, clean, noise, alpha_cumprod)
    noisy = objectives.add_noise(clean, noise, alpha_cumprod)
    implied = objectives.predict_clean_and_noise(prediction, target, noisy, alpha_cumprod)
    assert compute_relative_error(implied, (clean, noise)) < 1e-5


@given(st.integers(0, 1000), st.floats(0, 18))
def test_spatial_guidance_matches_paper_equation(seed, w):
    parts, unconditional = (
        sample_normal(2, 3, 4, 4, 2, seed=seed),
        sample_normal(2, 4, 4, 2, seed=seed),
    )
    masks = np.asarray(jax.nn.softmax(sample_normal(2, 3, 4, 4, seed=seed), axis=1))
    mixed = (masks[..., None] * parts).sum(axis=1)
    emphasized_masks = masks.copy()
    emphasized_masks[:, 1] += w * (masks.argmax(axis=1) == 1)
    expected = unconditional + (emphasized_masks[..., None] * (parts - unconditional[:, None])).sum(
        axis=1
    )
    added = guidance.compute_spatial_guidance(
        parts, masks, unconditional, np.array([[0, w, 0]] * 2)
    )
    assert compute_relative_error(mixed + added, expected) < 1e-5


def test_exponential_decay_follows_linear_warmup():
    optimizer = default_config().optimizer
    optimizer.update(decay="exponential", warmup_steps=10, decay_steps=110)
    rates = [make_learning_rate_schedule(optimizer, 2.0)(step) for step in (0, 5, 10, 60, 110, 500)]
    assert rates == pytest.approx([0, 1, 2, 2 * 0.02**0.5, 0.04, 0.04])
