"""Counts the parameters of CODiT's CLEVRTex model, and XLA's count of its FLOPs on one image."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from clu.parameter_overview import count_parameters

from benchmarks.commands import make_parser
from benchmarks.full_size import NETWORKS, get_frozen_shapes
from ocd.config.loading import load_preset
from ocd.method.factory import Networks, build_method


def format_gflop(function: Callable[..., Any], *shapes: Any) -> str:
    cost: Any = jax.jit(function).lower(*shapes).cost_analysis()
    return f"{cost['flops'] / 1e9:,.0f} GFLOP"


def main(argv: list[str]) -> None:
    make_parser("codit_size").parse_args(argv)
    config = load_preset("codit_clevrtex")[1]
    networks = Networks(vae=NETWORKS.vae)
    frozen, _ = get_frozen_shapes(networks)
    image = np.zeros((1, 256, 256, 3), np.uint8)
    for config.denoiser.unconditional in (False, True):
        method = build_method(config, networks)
        trainable = jax.eval_shape(method.init, jax.random.key(0))
        random_inputs = jax.eval_shape(method.sample_random_inputs, jax.random.key(0), np.arange(1))
        inputs = trainable, frozen, {"image": image}, random_inputs
        print(f"denoiser.unconditional={config.denoiser.unconditional}")
        for name, tree in (trainable | {"all trained": trainable}).items():
            print(f"  {name}: {count_parameters(tree):,} parameters")
        print("  VAE encoder:", format_gflop(method.space.compute_moments, frozen, image))
        print("  forward, with it:", format_gflop(method.compute_loss, *inputs))
        print("  and backward:", format_gflop(jax.grad(method.compute_loss, has_aux=True), *inputs))
