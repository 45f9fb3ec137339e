"""Analyzes a preset's full-size step on 32 simulated devices.

It lowers the step for TPU and CUDA, and counts the bytes of its collectives.
"""

import json
import re
from collections import Counter
from typing import Any
from unittest import mock

import jax
from ml_collections import ConfigDict

from benchmarks.commands import make_parser
from benchmarks.full_size import build_abstract_method, make_abstract_batch
from benchmarks.hlo import count_shape_bytes
from ocd.config.loading import load_preset
from ocd.method.encoder import Batch
from ocd.method.method import Params
from ocd.runtime.sharding import make_mesh
from ocd.training.optimizer import make_optimizer
from ocd.training.step import TrainState, make_step

DEVICE_COUNT = 32
COLLECTIVE = re.compile(
    r"= (.*?) (all-\w+(?:-all)?|reduce-scatter|collective-permute)(?:-start)?\("
)


def count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def count_collective_megabytes(program: str) -> dict[str, float]:
    """Returns the megabytes in the results of each kind of collective, on one device."""
    totals: Counter[str] = Counter()
    for shapes, kind in COLLECTIVE.findall(program):
        totals[kind] += count_shape_bytes(shapes)
    return {kind: total / 1e6 for kind, total in totals.items()}


def analyze_lowering(config: ConfigDict) -> dict[str, Any]:
    """Analyzes the step with both encoders in it, and the contrastive term enabled."""
    mesh, optimizer = make_mesh(), make_optimizer(config.optimizer)

    def make_step_and_inputs(implementation: str) -> tuple[Any, tuple[TrainState, Params, Batch]]:
        method, state, frozen = build_abstract_method(config, implementation)
        step = make_step(method, optimizer, mesh, (state, frozen), jax.random.key(0), 1)
        return step, (
            state,
            frozen,
            make_abstract_batch(config, max(config.batch_size, DEVICE_COUNT)),
        )

    def count_kernel_calls(step: Any, shapes: Any, platform: str) -> int:
        module = step.trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
        return len(re.findall(r"custom_call @\"?(tpu_custom_call|__cudnn)", module))

    # JAX queries the driver for these before it lowers to cuDNN.
    versions: Any = {
        "check_cudnn_version": lambda: 91000,
        "check_compute_capability": lambda _: True,
    }
    with mock.patch.multiple("jax._src.cudnn.fused_attention_stablehlo", **versions):
        cudnn_calls = count_kernel_calls(*make_step_and_inputs("cudnn"), "cuda")
    step, shapes = make_step_and_inputs("xla")
    return {
        "splash_calls_on_tpu": count_kernel_calls(*make_step_and_inputs("splash"), "tpu"),
        "cudnn_calls_on_cuda": cudnn_calls,
        "trainable_mb": count_bytes(shapes[0].trainable) / 1e6,
        "traffic_mb": count_collective_megabytes(step.lower(*shapes).compile().as_text()),
    }


def main(argv: list[str]) -> None:
    parser = make_parser("pods")
    parser.add_argument("presets", nargs="+")
    args = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    for preset in args.presets:
        print(
            json.dumps({"preset": preset, **analyze_lowering(load_preset(preset)[1])}), flush=True
        )
