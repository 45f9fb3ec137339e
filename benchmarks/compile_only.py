"""Compiles a paper preset's default training step for one GPU, without that GPU.

It shows the arithmetic, the memory traffic and the peak memory, but not the time. It needs the
extra [cuda], and takes minutes.
"""

import argparse
import json
import logging
import sys
from typing import Any

import jax

from benchmarks.flops import count_step_tflop
from benchmarks.full_size import build_abstract_method, make_training_batch
from benchmarks.gpu_target import GPUS, make_compile_only_mesh, trace_for_gpu
from benchmarks.hlo import count_kernel_bytes
from ocd.config.loading import load_preset
from ocd.errors import UserError
from ocd.training.compilation import compile_within_memory
from ocd.training.memory import GIB, USABLE_MEMORY_FRACTION
from ocd.training.optimizer import make_optimizer


def analyze_step(preset: str, device: str) -> dict[str, Any]:
    """Chooses the settings as a run does, for the step with the contrastive term."""
    config = load_preset(preset)[1]
    if config.latent != "vae" or config.backbone.name == "dino":
        raise UserError(f"{preset} has no full-size networks here. Give a CODA or CODiT preset.")
    mesh = make_compile_only_mesh(device)
    method, state, frozen = build_abstract_method(config, "cudnn")
    shapes = state, frozen, make_training_batch(config, method)
    compilations: list[jax.stages.Lowered] = []

    def compile_lowered(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        compilations.append(lowered)
        return lowered.compile()

    with trace_for_gpu():
        fitted = compile_within_memory(
            config,
            method,
            make_optimizer(config.optimizer),
            mesh,
            shapes,
            contrast=True,
            memory_bytes=GPUS[device].pool_bytes,
            compile_lowered=compile_lowered,
        )
    config.remat, config.microbatches = fitted.settings
    kernel_bytes = count_kernel_bytes(fitted.step.as_text() or "")
    return {
        "preset": preset,
        "device": device,
        "batch_size": config.batch_size,
        **fitted.settings._asdict(),
        "compilations": len(compilations),
        "tflop_per_image": count_step_tflop(config) / config.batch_size,
        "library_gb_per_image": kernel_bytes["library"] / 1e9 / config.batch_size,
        "other_kernel_gb_per_image": kernel_bytes["other"] / 1e9 / config.batch_size,
        "peak_gib": fitted.peak_bytes / GIB,
        "limit_gib": USABLE_MEMORY_FRACTION * GPUS[device].pool_bytes / GIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compile_only", description=__doc__)
    parser.add_argument("preset", metavar="PRESET", help="such as coda_coco or coda_coco:fast")
    parser.add_argument("--device", choices=GPUS, default="h100", help="h100 has 80 GB, l4 24 GB")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ocd").setLevel(logging.INFO)
    try:
        report = analyze_step(args.preset, args.device)
    except UserError as error:
        sys.exit(str(error))
    lines = [f"{k}: {v:.2f}" if isinstance(v, float) else f"{k}: {v}" for k, v in report.items()]
    print(json.dumps(report) if args.json else "\n".join(lines))


if __name__ == "__main__":
    main()
