"""Noise schedules, and the distribution of training timesteps."""

import numpy as np
from jaxtyping import Float


def compute_alphas_cumprod(
    schedule: str, steps: int, beta_start: float, beta_end: float
) -> Float[np.ndarray, " t"]:
    """Returns ᾱ_t, the signal's fraction of the variance, from t = 0 (least noise) upwards."""
    if schedule == "linear":
        betas = np.linspace(beta_start, beta_end, steps)
    elif schedule == "scaled_linear":
        betas = np.linspace(beta_start**0.5, beta_end**0.5, steps) ** 2
    elif schedule == "cosine":  # Nichol and Dhariwal, 2021; ignores beta_start and beta_end
        curve = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - curve[1:] / curve[:-1], 0.999)
    else:
        raise ValueError(f"unknown schedule {schedule!r}")
    return np.cumprod(1 - betas)


def compute_log_snr(alphas_cumprod: Float[np.ndarray, " t"]) -> Float[np.ndarray, " t"]:
    return np.log(alphas_cumprod / (1 - alphas_cumprod))


def compute_timestep_probabilities(
    alphas_cumprod: Float[np.ndarray, " t"], focus: float, mean: float, std: float
) -> Float[np.ndarray, " t"]:
    """Returns p(t): a normal log-SNR with probability `focus`, and otherwise a uniform t.

    At low noise the denoiser does not need the slots, so they train faster at high noise. The
    uniform component keeps every t in training, which sampling requires.
    """
    from scipy.special import ndtr  # slow to import, and an encoder does not need it

    log_snr = compute_log_snr(alphas_cumprod)
    bin_edges = np.concatenate([[np.inf], (log_snr[1:] + log_snr[:-1]) / 2, [-np.inf]])
    focused = -np.diff(ndtr((bin_edges - mean) / std))
    return focus * focused + (1 - focus) / len(log_snr)
