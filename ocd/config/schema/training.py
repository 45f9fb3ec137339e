"""The keys of the training loop and the optimizer."""

import math

from ocd.config.schema.constants import (
    MAX_SEED,
    PRECISIONS,
)
from ocd.config.schema.key import ConfigKey

TRAINING_KEYS = (
    ConfigKey(
        "paper",
        "",
        "The preset whose published metrics `ocd evaluate` shows beside the run's.",
        resumable=True,
    ),
    ConfigKey(
        "steps", 1000, "The total number of optimizer steps.", range=(0, math.inf), resumable=True
    ),
    ConfigKey(
        "seed",
        0,
        "The seed of the initial weights, the batches and the noise.",
        range=(0, MAX_SEED),
    ),
    ConfigKey("batch_size", 16, "The number of images per step, over all devices."),
    ConfigKey("init_from", "", "A MODEL whose weights a new run starts from."),
    ConfigKey(
        "fsdp",
        1,
        "The number of devices over which weights and optimizer state are sharded.",
        resumable=True,
    ),
    ConfigKey(
        "attention",
        "auto",
        "The attention implementation: `auto` is `fused` (cuDNN or splash) where that works, and "
        "otherwise `xla`.",
        choices=("auto", "fused", "xla"),
        resumable=True,
    ),
    ConfigKey(
        "microbatches",
        1,
        "The number of parts of a batch over which gradients are accumulated, or 0 for the "
        "fewest that fit in device memory.",
        range=(0, math.inf),
        resumable=True,
    ),
    ConfigKey(
        "precision",
        "auto",
        "The compute type: `auto` is bfloat16 on accelerators and float32 on a CPU.",
        choices=PRECISIONS,
    ),
    ConfigKey(
        "remat",
        False,
        "Whether the backward pass recomputes the denoiser's blocks to save memory, or None, as in "
        "the paper presets, to do so only if no allowed `microbatches` fits without it.",
        inherited=True,
        resumable=True,
        automatic=True,
    ),
    ConfigKey("log_every", 50, "The number of steps between log records.", resumable=True),
    ConfigKey(
        "wandb_project",
        "",
        "The Weights & Biases project that receives the log records, or empty for none.",
        resumable=True,
    ),
    ConfigKey("checkpoint_every", 500, "The number of steps between checkpoints.", resumable=True),
    ConfigKey(
        "keep_every",
        50_000,
        "The number of steps between checkpoints that are kept besides the last three, or 0 for "
        "none.",
        range=(0, math.inf),
        resumable=True,
    ),
    ConfigKey(
        "profile_step",
        0,
        "The first of five steps that the profiler traces, or 0 for no trace.",
        range=(0, math.inf),
        resumable=True,
    ),
    ConfigKey(
        "eval_every",
        500,
        "The number of steps between evaluations, or 0 for no evaluation.",
        range=(0, math.inf),
        resumable=True,
    ),
    ConfigKey(
        "eval_images",
        256,
        "The maximum number of validation images per evaluation during training.",
        resumable=True,
    ),
    ConfigKey(
        "eval_sheets",
        4,
        "The number of validation images that the report shows slot by slot.",
        range=(0, 8),
        resumable=True,
    ),
    ConfigKey(
        "cache_limit_gb",
        100.0,
        "The size limit in GB of each frozen encoder's cache, or 0 for no cache.",
        range=(0, math.inf),
        resumable=True,
    ),
    ConfigKey(
        "optimizer.name",
        "adamw",
        "The optimizer: `muon` is Muon for matrices and Adam for other parameters.",
        choices=("adamw", "muon"),
        inherited=True,
    ),
    ConfigKey(
        "optimizer.learning_rate.backbone",
        1e-4,
        "The peak learning rate of a trained backbone.",
        range=(0, math.inf),
        inherited=True,
    ),
    ConfigKey(
        "optimizer.learning_rate.slots",
        1e-4,
        "The peak learning rate of Slot Attention.",
        range=(0, math.inf),
        inherited=True,
    ),
    ConfigKey(
        "optimizer.learning_rate.denoiser",
        1e-4,
        "The peak learning rate of the denoiser.",
        range=(0, math.inf),
        inherited=True,
    ),
    ConfigKey("optimizer.rate_scale", 1.0, "A factor on all three learning rates."),
    ConfigKey(
        "optimizer.warmup_steps",
        100,
        "The number of steps of learning rate warmup.",
        range=(0, math.inf),
    ),
    ConfigKey(
        "optimizer.decay",
        "constant",
        "The learning rate's decay schedule.",
        choices=("constant", "cosine", "exponential"),
    ),
    ConfigKey(
        "optimizer.decay_steps",
        0,
        "The step at which the decay ends, or 0 for `steps` at the first launch.",
        range=(0, math.inf),
        resumable=True,
    ),
    ConfigKey("optimizer.b1", 0.9, "Adam's decay rate for the first moment.", range=(0, 0.99999)),
    ConfigKey(
        "optimizer.b2",
        0.999,
        "Adam's decay rate for the second moment.",
        range=(0, 0.99999),
        inherited=True,
    ),
    ConfigKey(
        "optimizer.weight_decay",
        0.01,
        "The coefficient of decoupled weight decay.",
        range=(0, math.inf),
    ),
    ConfigKey(
        "optimizer.clip", 1.0, "The limit on the gradient's global norm, or `inf` for no clipping."
    ),
)
