"""Compiles the training steps ahead of time, and logs the model's size."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax
from clu.parameter_overview import count_parameters
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered
from ml_collections import ConfigDict

from ocd.method.components import replace_fields
from ocd.method.encoder import Batch
from ocd.method.method import Method, Params
from ocd.runtime.rng import make_named_key
from ocd.runtime.sharding import get_data_sharding, get_fsdp_sharding, get_replicated_sharding
from ocd.training import memory
from ocd.training.step import Step, TrainState, make_step
from ocd.training.step_settings import FittedStep, MemoryModel, StepSettings, choose_step_settings

Shapes = tuple[TrainState, Params, Batch]

log = logging.getLogger(__name__)


def compile_steps(
    config: ConfigDict,
    method: Method,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    shapes: Shapes,
    initial_step: int,
    stored_settings: StepSettings | None = None,
) -> dict[bool, Step]:
    """Returns the steps after `initial_step`, keyed by whether the contrastive term is on.

    The step that needs more memory is compiled and checked now, so that a run cannot run out of
    memory when the term starts. It sets `config.microbatches` and `config.remat` to the values
    chosen. Every process must call it.
    """
    state, frozen, _ = shapes
    device = jax.devices()[0].device_kind
    dtype = np.dtype(method.encoder.dtype).name
    log.info(
        "Model: on %d x %s in %s, with %s attention",
        mesh.size,
        device,
        dtype,
        method.attention_implementation,
    )
    log.info("  trainable parameters: %s", _format_parameter_counts(state.trainable))
    log.info("  frozen parameters: %s", _format_parameter_counts(frozen))

    if (term := method.contrastive).weight:
        warning = ""
        if not term.is_enabled(config.steps):
            warning = (
                ". Warning: this run ends before then. To use the term, lower contrastive.start."
            )
        log.info("Contrastive term: from step %d%s", term.start + 1, warning)

    is_enabled_at_start = term.is_enabled(initial_step + 1)
    is_enabled_at_end = term.is_enabled(max(initial_step + 1, config.steps))
    compiled = compile_within_memory(
        config, method, optimizer, mesh, shapes, is_enabled_at_end, stored_settings=stored_settings
    )
    config.remat, config.microbatches = compiled.settings
    steps: dict[bool, Step] = {is_enabled_at_end: compiled.step}
    if is_enabled_at_start != is_enabled_at_end:
        steps[is_enabled_at_start] = _lower_step(
            config, method, optimizer, mesh, shapes, is_enabled_at_start, compiled.settings
        ).compile()
    return steps


def compile_within_memory(
    config: ConfigDict,
    method: Method,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    shapes: Shapes,
    contrast: bool,
    *,
    memory_bytes: float | None = None,
    stored_settings: StepSettings | None = None,
    compile_lowered: Callable[[Lowered], Compiled] = Lowered.compile,
) -> FittedStep[Compiled]:
    """Compiles the fastest step that fits, as `choose_step_settings` describes.

    `memory_bytes` is each device's memory, and by default that of the smallest device of the
    launch. Every process must call it, and all choose the same settings.
    """
    state, frozen, batch = shapes

    def compile_step(settings: StepSettings) -> tuple[Any, float]:
        lowered = _lower_step(config, method, optimizer, mesh, shapes, contrast, settings)
        try:
            step = compile_lowered(lowered)
        except jax.errors.JaxRuntimeError as error:
            if not memory.is_out_of_memory(error):
                raise
            return None, memory.all_reduce_max_bytes(math.inf)
        return step, memory.all_reduce_max_bytes(memory.count_working_bytes(step))

    def estimate_activation_bytes(remat: bool) -> float:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            total_bytes = memory.estimate_activation_bytes(
                _set_remat(method, remat), state.trainable, frozen, batch, contrast
            )
        return total_bytes / mesh.size

    if memory_bytes is None:
        memory_bytes = -memory.all_reduce_max_bytes(-memory.get_device_memory_bytes())
    count_bytes = memory.count_bytes_per_device
    model = MemoryModel(
        limit_bytes=memory.USABLE_MEMORY_FRACTION * memory_bytes,
        resident_bytes=count_bytes((state, frozen), get_fsdp_sharding(mesh, (state, frozen)))
        + count_bytes(batch, get_data_sharding(mesh)),
        gradient_bytes=count_bytes(state.trainable, get_replicated_sharding(mesh)),
        estimate_activation_bytes=estimate_activation_bytes,
    )
    compiled = choose_step_settings(config, mesh.size, model, compile_step, stored_settings)
    log.info(
        "Memory: with microbatches=%d and remat=%s, the step needs %.2f GiB of each device's "
        "usable %.1f GiB",
        compiled.settings.microbatches,
        str(compiled.settings.remat).lower(),
        compiled.peak_bytes / memory.GIB,
        model.limit_bytes / memory.GIB,
    )
    return compiled


def _lower_step(
    config: ConfigDict,
    method: Method,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    shapes: Shapes,
    contrast: bool,
    settings: StepSettings,
) -> Lowered:
    method = _set_remat(method, settings.remat)
    key = make_named_key(config.seed, "train")
    step = make_step(method, optimizer, mesh, shapes[:2], key, settings.microbatches, contrast)
    return step.lower(*shapes)


def _set_remat(method: Method, remat: bool) -> Method:
    return replace(method, denoiser=replace_fields(method.denoiser, remat=remat))


def _format_parameter_counts(params: Params) -> str:
    counts = {group: count_parameters({group: tree}) for group, tree in params.items()}
    groups = ", ".join(f"{group} {count:,}" for group, count in counts.items())
    return f"{sum(counts.values()):,} ({groups})" if counts else "none"
