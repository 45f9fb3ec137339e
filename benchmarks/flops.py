"""Counts the arithmetic of matrix products and convolutions, with loops' trip counts."""

import math
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.stages import Wrapped
from ml_collections import ConfigDict

from benchmarks.full_size import build_abstract_method, make_training_batch
from ocd.config.loading import load_preset
from ocd.runtime.sharding import make_mesh
from ocd.training.optimizer import make_optimizer
from ocd.training.step import make_step


def count_flops(jitted: Wrapped, *shapes: Any) -> float:
    """Counts a multiply-add as two FLOPs. Dead code is excluded."""
    jaxpr = jitted.trace(*shapes).jaxpr.jaxpr
    return _count_jaxpr_flops(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _count_jaxpr_flops(jaxpr: Jaxpr) -> float:
    return sum(map(_count_equation_flops, jaxpr.eqns))


def _count_equation_flops(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    arrays: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if name == "dot_general":
        (contracting_axes, _), _ = params["dimension_numbers"]
        return 2 * arrays[-1].size * math.prod(arrays[0].shape[axis] for axis in contracting_axes)
    if name == "conv_general_dilated":  # the zeros between a dilated input's pixels do not count
        _, kernel, result = arrays
        taps = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * result.size * taps / math.prod(params["lhs_dilation"])
    inner_flops = sum(map(_count_jaxpr_flops, jaxprs_in_params(params)))
    if name == "while" and inner_flops:
        raise ValueError("Cannot count the FLOPs of a while loop that contains matrix products.")
    return inner_flops * (params["length"] if name == "scan" else 1)


def count_step_tflop(config: ConfigDict) -> float:
    """Counts the step with the config's `remat` and `microbatches`, or without if automatic."""
    method, state, frozen = build_abstract_method(config, "xla")
    optimizer = make_optimizer(config.optimizer)
    microbatches = config.microbatches or 1
    step = make_step(
        method, optimizer, make_mesh(1), (state, frozen), jax.random.key(0), microbatches
    )
    return count_flops(step, state, frozen, make_training_batch(config, method)) / 1e12


def count_tflop_per_image(preset: str) -> float:
    config = load_preset(preset)[1]
    return count_step_tflop(config) / config.batch_size


def count_recipe_tflop() -> dict[str, float]:
    from benchmarks.speed import baseline  # imports PyTorch

    return {
        "authors_tflop_per_image": baseline.count_coda_tflop_per_image(),
        "coda_tflop_per_image": count_tflop_per_image("coda_coco"),
        "coda_fast_tflop_per_image": count_tflop_per_image("coda_coco:fast"),
    }
