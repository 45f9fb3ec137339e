"""Distances between two images, and between two sets of images."""

from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter
from scipy.special import softmax, xlogy

from ocd.config.validation import require_condition
from ocd.evaluation.segmentation.protocol import Scores

Features = Float[np.ndarray, "n d"]
SSIM_RADIUS = 5
MAX_PSNR = 100.0  # of an exact reconstruction, in a mean over images


def mse(image: Any, generated_image: Any) -> float:
    """Returns the mean squared error per channel value in [0, 1].

    Args:
        image: The reference, [height, width, channel], of uint8 or of floats in [0, 1].
        generated_image: The generated image, of the same shape.

    Example:
        >>> error = mse(image, reconstruction)
    """
    x, y = _to_image_pair(image, generated_image)
    return float(np.square(x - y).mean())


def psnr(image: Any, generated_image: Any) -> float:
    """Returns the peak signal-to-noise ratio in dB, which is infinite for equal images.

    Args:
        image: The reference, as in `mse`.
        generated_image: The generated image.

    Example:
        >>> decibels = psnr(image, reconstruction)
    """
    error = mse(image, generated_image)
    return float(-10 * np.log10(error)) if error else np.inf


def ssim(image: Any, generated_image: Any) -> float:
    """Returns SSIM (Wang et al., 2004), with an unpadded 11 x 11 Gaussian window on each channel.

    Args:
        image: The reference, as in `mse`.
        generated_image: The generated image.

    Example:
        >>> similarity = ssim(image, reconstruction)
    """
    x, y = _to_image_pair(image, generated_image)
    require_condition(
        min(x.shape[:2]) > 2 * SSIM_RADIUS, "SSIM needs images of at least 11 x 11 pixels."
    )
    inner = slice(SSIM_RADIUS, -SSIM_RADIUS)
    mean_x, mean_y, squares, products = (
        gaussian_filter(values, 1.5, radius=SSIM_RADIUS, axes=(0, 1))[inner, inner]
        for values in (x, y, x * x + y * y, x * y)
    )
    mean_product = mean_x * mean_y
    mean_squares = mean_x**2 + mean_y**2
    luminance = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
    structure = (2 * (products - mean_product) + 0.03**2) / (squares - mean_squares + 0.03**2)
    return float((luminance * structure).mean())


def compute_pixel_metrics(image: np.ndarray, generated_image: np.ndarray) -> Scores:
    """Returns pixel metrics. `mse_mean_colour` is the MSE of `image` against its mean colour."""
    return {
        "mse": mse(image, generated_image),
        "mse_mean_colour": float(_scale_pixels(image).var(axis=(0, 1)).mean()),
        "psnr": min(psnr(image, generated_image), MAX_PSNR),
        "ssim": ssim(image, generated_image) if len(image) > 2 * SSIM_RADIUS else np.nan,
    }


def frechet_distance(real: Features, generated: Features) -> float:
    """Returns the Fréchet distance between fitted Gaussians. On Inception features it is FID.

    Args:
        real: The real images' features, [image, feature].
        generated: The generated images' features.

    Example:
        >>> distance = frechet_distance(real_features, generated_features)
    """
    real, generated = _to_feature_sets(real, generated)
    first, second = (np.atleast_2d(np.cov(x, rowvar=False)) for x in (real, generated))
    # Σ₁Σ₂ has the eigenvalues of this symmetric matrix, for which they are stable and real.
    values, vectors = np.linalg.eigh(first)
    root = vectors * np.sqrt(values.clip(0))
    cross_trace = np.sqrt(np.linalg.eigvalsh(root.T @ second @ root).clip(0)).sum()
    mean_difference = real.mean(axis=0, dtype=np.float64) - generated.mean(axis=0, dtype=np.float64)
    return float(
        mean_difference @ mean_difference + first.trace() + second.trace() - 2 * cross_trace
    )


def kernel_distance(
    real: Features, generated: Features, subsets: int = 100, subset_size: int = 1000, seed: int = 0
) -> float:
    """Returns the unbiased MMD² with a cubic kernel. On Inception features it is KID.

    Args:
        real: The real images' features, [image, feature].
        generated: The generated images' features.
        subsets: The number of random subsets to average over.
        subset_size: The maximum image count of a subset.
        seed: Seed of the subsets.

    Example:
        >>> distance = kernel_distance(real_features, generated_features)
    """
    real, generated = _to_feature_sets(real, generated)
    size = min(subset_size, len(real), len(generated))
    rng = np.random.default_rng(seed)

    def compute_mean_kernel(x: Features, y: Features) -> float:
        kernel = x @ y.T / x.shape[1] + 1
        kernel *= kernel * kernel
        return (kernel.sum() - kernel.trace()) / (size**2 - size) if x is y else kernel.mean()

    estimates = []
    for _ in range(1 if size == len(real) == len(generated) else subsets):
        x, y = (f[rng.choice(len(f), size, replace=False)].astype(float) for f in (real, generated))
        estimates.append(
            compute_mean_kernel(x, x) + compute_mean_kernel(y, y) - 2 * compute_mean_kernel(x, y)
        )
    return float(np.mean(estimates))


def inception_score(logits: Float[np.ndarray, "n classes"], splits: int = 10) -> float:
    """Returns exp E KL(p(y|x) ‖ p(y)), averaged over splits.

    Args:
        logits: Class logits, [image, class], which are split in the given order.
        splits: The split count. CODiT uses n / 10.

    Example:
        >>> score = inception_score(logits)
    """
    require_condition(
        np.ndim(logits) == 2 and 1 <= splits <= len(logits),
        f"Logits of shape {list(np.shape(logits))} cannot be cut into {splits} splits.",
    )
    parts = np.array_split(softmax(np.asarray(logits, np.float64), axis=1), splits)
    information = [(xlogy(p, p) - xlogy(p, p.mean(axis=0))).sum(axis=1).mean() for p in parts]
    return float(np.exp(information).mean())


def _scale_pixels(pixels: Any) -> Float[np.ndarray, "h w *c"]:
    array = np.asarray(pixels)
    values = array / (255.0 if array.dtype == np.uint8 else np.float64(1))
    require_condition(
        values.ndim in (2, 3) and values.shape[2:] <= (4,) and values.size > 0,
        f"An image has the shape [height, width, channel], not {list(values.shape)}.",
    )
    require_condition(
        bool(-0.002 < values.min() <= values.max() < 1.002),
        f"An image runs from {values.min():g} to {values.max():g}. Give uint8, or floats to 1.",
    )
    return values


def _to_image_pair(image: Any, generated_image: Any) -> tuple[np.ndarray, np.ndarray]:
    x, y = _scale_pixels(image), _scale_pixels(generated_image)
    require_condition(
        x.shape == y.shape, f"The shapes differ: {list(x.shape)} and {list(y.shape)}."
    )
    return x, y


def _to_feature_sets(real: Any, generated: Any) -> tuple[Features, Features]:
    x, y = np.asarray(real), np.asarray(generated)
    require_condition(
        x.ndim == y.ndim == 2 and x.shape[1] == y.shape[1] and min(len(x), len(y)) > 1,
        "Give two arrays [image, feature] with as many features and at least two images each, "
        f"not {list(x.shape)} and {list(y.shape)}.",
    )
    require_condition(
        bool(np.isfinite(x).all() and np.isfinite(y).all()), "The features are not finite."
    )
    return x, y
