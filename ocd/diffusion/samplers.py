"""DDPM, DDIM and DPM-Solver++.

Every sampler's step is a weighted sum of the same five arrays (`TERMS`), so a sampler is defined by
its per-step weights, and `run_sampler` runs all three.
"""

from collections.abc import Callable
from dataclasses import dataclass

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ocd.diffusion.objectives import Latents, predict_clean_and_noise

Vector = Float[np.ndarray, " n"]
Weights = dict[str, Vector]
TERMS = ("noisy", "clean", "noise", "clean_before", "fresh_noise")
# Fraction of the schedule's length. At the papers' step counts, the first t is at least 901 of
# 1,000.
MIN_START_FRACTION = 0.9


@dataclass(frozen=True)
class SchedulerOptions:
    """The supported options of diffusers' schedulers, under diffusers' names."""

    timestep_spacing: str = "trailing"
    steps_offset: int = 0
    set_alpha_to_one: bool = True
    clip_sample: bool = False


@flax.struct.dataclass
class SamplerCoefficients:
    t: Int[np.ndarray, " n"]
    alpha_cumprod: Vector
    weights: Weights


def compute_spaced_timesteps(
    timestep_count: int, steps: int, options: SchedulerOptions
) -> Int[np.ndarray, " steps"]:
    if options.timestep_spacing == "leading":
        return np.arange(steps)[::-1] * (timestep_count // steps) + options.steps_offset
    if options.timestep_spacing == "linspace":
        return np.linspace(0, timestep_count - 1, steps).round()[::-1].astype(int)
    return (timestep_count - np.arange(steps) * (timestep_count / steps)).round().astype(int) - 1


def compute_ddpm_weights(
    alphas_cumprod: Vector, t: Int[np.ndarray, " n"], options: SchedulerOptions
) -> Weights:
    """Returns the weights of Ho et al., 2020, equations 6 and 7."""
    alpha_cumprod = alphas_cumprod[t]
    alpha_cumprod_next = np.append(alphas_cumprod[t[1:]], 1)
    beta = 1 - alpha_cumprod / alpha_cumprod_next
    return {
        "clean": np.sqrt(alpha_cumprod_next) * beta / (1 - alpha_cumprod),
        "noisy": np.sqrt(1 - beta) * (1 - alpha_cumprod_next) / (1 - alpha_cumprod),
        "fresh_noise": np.sqrt(beta * (1 - alpha_cumprod_next) / (1 - alpha_cumprod)),
    }


def compute_ddim_weights(
    alphas_cumprod: Vector, t: Int[np.ndarray, " n"], options: SchedulerOptions
) -> Weights:
    """Returns the weights of Song et al., 2021, equation 12 with η = 0.

    Each step ends at the next timestep. diffusers subtracts a constant stride instead, which is
    equivalent only if the timesteps are that far apart.
    """
    alpha_cumprod_next = np.append(
        alphas_cumprod[t[1:]], 1 if options.set_alpha_to_one else alphas_cumprod[0]
    )
    return {"clean": np.sqrt(alpha_cumprod_next), "noise": np.sqrt(1 - alpha_cumprod_next)}


def compute_dpm_solver_weights(
    alphas_cumprod: Vector, t: Int[np.ndarray, " n"], options: SchedulerOptions
) -> Weights:
    """Returns the weights of Lu et al., 2022, algorithm 2 (2M).

    The first and last steps are first-order.
    """
    alpha, sigma = np.sqrt(alphas_cumprod[t]), np.sqrt(1 - alphas_cumprod[t])
    alpha_next, sigma_next = np.append(alpha[1:], 1), np.append(sigma[1:], 0)
    h = np.diff(np.log(alpha / sigma))
    correction = np.zeros(len(t))  # 1 / 2r
    correction[1:-1] = h[1:] / h[:-1] / 2
    gain = alpha_next - alpha * sigma_next / sigma  # -α_next (exp(-h) - 1)
    return {
        "noisy": sigma_next / sigma,
        "clean": gain * (1 + correction),
        "clean_before": -gain * correction,
    }


SAMPLERS = {
    "ddpm": compute_ddpm_weights,
    "ddim": compute_ddim_weights,
    "dpm_solver": compute_dpm_solver_weights,
}


def select_timesteps(
    sampler: str, timestep_count: int, steps: int, options: SchedulerOptions
) -> Int[np.ndarray, " steps"]:
    """Returns `steps` decreasing timesteps, for any `steps` from 1 to `timestep_count`.

    Sampling starts from pure noise, so the first timestep must be near `timestep_count`. If the
    grid of `options` starts too low or does not fit the schedule, the trailing grid replaces it.
    """
    # diffusers' DPM-Solver counts the noise-free end of the other two grids as a grid point.
    has_end_point = sampler == "dpm_solver" and options.timestep_spacing != "trailing"
    point_count = steps + 1 if has_end_point else steps
    t = compute_spaced_timesteps(timestep_count, point_count, options)[:steps]
    if MIN_START_FRACTION * timestep_count <= t[0] < timestep_count and (np.diff(t) < 0).all():
        return t
    return compute_spaced_timesteps(timestep_count, steps, SchedulerOptions("trailing"))


def compute_sampler_coefficients(
    sampler: str, alphas_cumprod: Vector, steps: int, options: SchedulerOptions
) -> SamplerCoefficients:
    t = select_timesteps(sampler, len(alphas_cumprod), steps, options)
    return compute_coefficients_for_timesteps(sampler, alphas_cumprod, t, options)


def compute_coefficients_for_timesteps(
    sampler: str, alphas_cumprod: Vector, t: Int[np.ndarray, " n"], options: SchedulerOptions
) -> SamplerCoefficients:
    weights = SAMPLERS[sampler](alphas_cumprod, t, options)
    return SamplerCoefficients(
        t, alphas_cumprod[t], {term: weights.get(term, np.zeros(len(t))) for term in TERMS}
    )


def run_sampler(
    denoise: Callable[[Latents, Int[Array, ""]], Latents],
    prediction: str,
    clip: bool,
    coefficients: SamplerCoefficients,
    initial_latents: Latents,
    sample_noise: Callable[[Int[Array, ""]], Latents],
    inpaint: Callable[[Latents, Float[Array, " b"]], Latents] = lambda noisy, alpha_cumprod: noisy,
) -> Latents:
    """Returns the latents after one step per timestep of `coefficients`.

    `inpaint` may overwrite the known latents before each step, at that step's noise level.
    """

    def run_step(
        carry: tuple[Latents, Latents], current: SamplerCoefficients
    ) -> tuple[tuple[Latents, Latents], None]:
        noisy, clean_before = carry
        alpha_cumprod = jnp.full(len(initial_latents), current.alpha_cumprod)
        t = jnp.asarray(current.t)
        noisy = inpaint(noisy, alpha_cumprod)
        clean, noise = predict_clean_and_noise(prediction, denoise(noisy, t), noisy, alpha_cumprod)
        clean = clean.clip(-1, 1) if clip else clean
        terms = zip(TERMS, (noisy, clean, noise, clean_before, sample_noise(t)), strict=True)
        next_latents = jnp.asarray(sum(current.weights[name] * term for name, term in terms))
        return (next_latents, clean), None

    (latents, _), _ = jax.lax.scan(
        run_step, (initial_latents, jnp.zeros_like(initial_latents)), coefficients
    )
    return latents
