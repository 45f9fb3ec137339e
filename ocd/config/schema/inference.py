"""The keys that give the defaults for segmenting and generating."""

import math

from ocd.config.schema.constants import (
    MAX_GUIDANCE,
    MAX_RESOLUTION,
    MAX_SLOTS,
)
from ocd.config.schema.key import ConfigKey

INFERENCE_KEYS = (
    ConfigKey(
        "inference.resolution",
        0,
        "The default short side in pixels at which an image is encoded, or 0 for `data.size`.",
        range=(0, MAX_RESOLUTION),
        inherited=True,
        resumable=True,
    ),
    ConfigKey(
        "inference.refine",
        False,
        "Whether mask borders are moved to the image's edges by default.",
        inherited=True,
        resumable=True,
    ),
    ConfigKey(
        "sampling.sampler",
        "dpm_solver",
        "The default sampler, where `dpm_solver` is DPM-Solver++.",
        choices=("ddpm", "ddim", "dpm_solver"),
        inherited=True,
        resumable=True,
    ),
    ConfigKey(
        "sampling.steps", 25, "The default number of sampler steps.", inherited=True, resumable=True
    ),
    ConfigKey(
        "sampling.guidance",
        1.0,
        "The default guidance scale, where 1 is no guidance.",
        range=(0, MAX_GUIDANCE),
        inherited=True,
        resumable=True,
    ),
    ConfigKey(
        "concepts.count",
        0,
        "The number of k-means clusters in the concept library, or 0 for one per slot.",
        range=(0, MAX_SLOTS),
        inherited=True,
        resumable=True,
    ),
    ConfigKey(
        "concepts.images",
        2048,
        "The number of training images whose slots are clustered, or 0 for no concept library.",
        range=(0, math.inf),
        resumable=True,
    ),
)
