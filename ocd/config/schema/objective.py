"""The keys of the diffusion process and the loss terms."""

import math

from ocd.config.schema.constants import (
    MAX_SLOTS,
)
from ocd.config.schema.key import ConfigKey

OBJECTIVE_KEYS = (
    ConfigKey(
        "conditioning_dropout",
        0.0,
        "The fraction of images whose slots are hidden from the denoiser in training.",
        range=(0, 0.99),
        inherited=True,
    ),
    ConfigKey(
        "diffusion.steps",
        1000,
        "The number of timesteps of the forward process.",
        range=(1, 1_000_000),
        inherited=True,
    ),
    ConfigKey(
        "diffusion.schedule",
        "linear",
        "The noise schedule.",
        choices=("linear", "scaled_linear", "cosine"),
        inherited=True,
    ),
    ConfigKey(
        "diffusion.beta_start",
        0.00085,
        "The first beta of the `linear` and `scaled_linear` schedules.",
        range=(1e-8, 0.999),
        inherited=True,
    ),
    ConfigKey(
        "diffusion.beta_end",
        0.012,
        "The last beta of the `linear` and `scaled_linear` schedules.",
        range=(1e-8, 0.999),
        inherited=True,
    ),
    ConfigKey(
        "diffusion.prediction",
        "noise",
        "What the denoiser predicts: the noise, the clean latents or the velocity.",
        choices=("noise", "clean", "v"),
        inherited=True,
    ),
    ConfigKey(
        "diffusion.focus",
        0.0,
        "The fraction of timesteps sampled with a normally distributed log-SNR instead of "
        "uniformly.",
        range=(0, 1),
        inherited=True,
    ),
    ConfigKey(
        "diffusion.focus_mean",
        -6.0,
        "The mean log-SNR for `diffusion.focus`.",
        range=(-30, 30),
        inherited=True,
    ),
    ConfigKey(
        "diffusion.focus_std",
        2.0,
        "The standard deviation of the log-SNR for `diffusion.focus`.",
        inherited=True,
    ),
    ConfigKey(
        "diffusion.mask_t",
        500,
        "The timestep at which generated masks are read.",
        range=(0, math.inf),
        inherited=True,
        resumable=True,
    ),
    ConfigKey(
        "contrastive.weight",
        0.0,
        "The weight of the contrastive term, or 0 for none.",
        range=(0, 1),
        inherited=True,
    ),
    ConfigKey(
        "contrastive.swap",
        0.5,
        "The probability that a negative takes a slot from the partner image.",
        range=(0.01, 1),
        inherited=True,
    ),
    ConfigKey(
        "contrastive.start",
        0,
        "The number of initial steps without the contrastive term.",
        range=(0, math.inf),
    ),
    ConfigKey(
        "contrastive.stop_gradient",
        True,
        "Whether the contrastive term's gradient is kept from the denoiser's weights.",
        inherited=True,
    ),
    ConfigKey(
        "contrastive.one_in", 1, "The negative pass takes one image in this many.", range=(1, 64)
    ),
    ConfigKey(
        "distillation_clusters",
        0,
        "The number of target clusters of self-distillation, which then trains the slots in place "
        "of the denoising loss, or 0 for none.",
        range=(0, MAX_SLOTS),
        inherited=True,
    ),
    ConfigKey(
        "distillation_margin",
        0.4,
        "The cosine similarity above which self-distillation predicts that two patches share a "
        "cluster.",
        range=(0, 0.95),
        inherited=True,
    ),
    ConfigKey(
        "distillation_walk_steps",
        0,
        "The length of the random walks whose destinations self-distillation clusters, or 0 to "
        "cluster the features and positions.",
        range=(0, 1024),
        inherited=True,
    ),
    ConfigKey(
        "losses",
        {},
        "More terms of the objective, by key, each with `name`, the import path of a function, "
        "and optionally `weight` and `kwargs`.",
        inherited=True,
    ),
)
