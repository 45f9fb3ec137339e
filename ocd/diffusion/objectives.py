"""The forward process, and the denoising objective."""

import jax.numpy as jnp
from jaxtyping import Array, Float

Latents = Float[Array, "b h w c"]


def _compute_signal_and_noise_scales(alpha_cumprod: Float[Array, " b"]) -> tuple[Array, Array]:
    alpha_cumprod = alpha_cumprod[:, None, None, None]
    return jnp.sqrt(alpha_cumprod), jnp.sqrt(1 - alpha_cumprod)


def add_noise(clean: Latents, noise: Latents, alpha_cumprod: Float[Array, " b"]) -> Latents:
    """Returns z_t = √ᾱ_t z_0 + √(1 - ᾱ_t) ε."""
    alpha, sigma = _compute_signal_and_noise_scales(alpha_cumprod)
    return alpha * clean + sigma * noise


def compute_target(
    prediction: str, clean: Latents, noise: Latents, alpha_cumprod: Float[Array, " b"]
) -> Latents:
    """Returns the denoiser's target: ε, z_0, or the velocity v (Salimans and Ho, 2022)."""
    alpha, sigma = _compute_signal_and_noise_scales(alpha_cumprod)
    return {"noise": noise, "clean": clean, "v": alpha * noise - sigma * clean}[prediction]


def predict_clean_and_noise(
    prediction: str, predicted: Latents, noisy: Latents, alpha_cumprod: Float[Array, " b"]
) -> tuple[Latents, Latents]:
    """Returns the z_0 and ε implied by `predicted`, a denoiser output of type `prediction`."""
    alpha, sigma = _compute_signal_and_noise_scales(alpha_cumprod)
    if prediction == "noise":
        return (noisy - sigma * predicted) / alpha, predicted
    if prediction == "clean":
        return predicted, (noisy - alpha * predicted) / sigma
    return alpha * noisy - sigma * predicted, alpha * predicted + sigma * noisy


def compute_denoising_error(predicted: Latents, target: Latents) -> Float[Array, " b"]:
    return jnp.square(predicted - target).mean(axis=(1, 2, 3))
