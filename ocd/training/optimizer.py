"""The optimizer: global norm clipping per model, then a learning rate per parameter group."""

from typing import Any

import optax
from ml_collections import ConfigDict

from ocd.config.schema.constants import FINAL_RATE_FRACTION

RATE_GROUP_ALIASES = {"registers": "slots", "unconditional": "denoiser"}


def make_learning_rate_schedule(config: ConfigDict, peak_rate: float) -> optax.Schedule:
    """Returns a linear warmup from 0, then the decay. `config` is the `optimizer` section."""
    decay_steps = max(config.decay_steps - config.warmup_steps, 1)
    decay_schedule = {
        "constant": optax.constant_schedule(peak_rate),
        "cosine": optax.cosine_decay_schedule(peak_rate, decay_steps, FINAL_RATE_FRACTION),
        "exponential": optax.exponential_decay(
            peak_rate, decay_steps, FINAL_RATE_FRACTION, end_value=peak_rate * FINAL_RATE_FRACTION
        ),
    }[config.decay]
    warmup_schedule = optax.linear_schedule(0, peak_rate, max(config.warmup_steps, 1))
    return optax.join_schedules([warmup_schedule, decay_schedule], [config.warmup_steps])


def make_optimizer(config: ConfigDict) -> optax.GradientTransformation:
    def make_group_optimizer(peak_rate: float) -> optax.GradientTransformation:
        schedule = make_learning_rate_schedule(config, peak_rate * config.rate_scale)
        if config.name == "adamw":
            return optax.adamw(schedule, config.b1, config.b2, weight_decay=config.weight_decay)
        # Scaled to the size of Adam's updates, so that one rate suits both.
        return optax.contrib.muon(
            schedule,
            weight_decay=config.weight_decay,
            adam_b1=config.b1,
            adam_b2=config.b2,
            consistent_rms=0.2,
        )

    groups = {
        group: make_group_optimizer(peak_rate) for group, peak_rate in config.learning_rate.items()
    }
    return optax.chain(
        optax.stateless(lambda grads, _: _clip_each_model(grads, config.clip)),
        optax.partition(groups, _get_rate_groups),
    )


def _get_rate_groups(trainable: dict[str, Any]) -> dict[str, str]:
    return {group: RATE_GROUP_ALIASES.get(group, group) for group in trainable}


def _clip_each_model(grads: Any, max_norm: float) -> dict[str, Any]:
    """Clips the unconditional denoiser separately, so that it cannot affect the other updates."""
    clip = optax.clip_by_global_norm(max_norm)
    clipped: dict[str, Any] = {}
    for is_unconditional in (False, True):
        model_grads = {
            group: grad
            for group, grad in grads.items()
            if (group == "unconditional") == is_unconditional
        }
        clipped |= clip.update(model_grads, optax.EmptyState())[0]
    return clipped
