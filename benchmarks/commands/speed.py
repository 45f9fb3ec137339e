"""Times ocd and PyTorch baselines, on the same device in the same run."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.commands import make_parser
from benchmarks.speed.measure import Metrics, Settings

IMPLEMENTATIONS = ("ocd", "eager", "compiled", "bfloat16")  # all but the first are PyTorch's
PRINT_PLATFORM = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"


class Workload(NamedTuple):
    cpu_batch_size: int
    accelerator_batch_size: int  # for a training step, the preset's
    implementations: tuple[str, ...] = IMPLEMENTATIONS
    baseline: str | None = None  # the workload whose PyTorch timings it is compared with
    batch_size_multiple: int = 1


WORKLOADS = {
    "coda": Workload(2, 128, batch_size_multiple=2),
    "coda_fast": Workload(4, 128, ("ocd",), "coda", batch_size_multiple=4),
    "train": Workload(2, 128, ("ocd",), "coda", batch_size_multiple=2),
    "cache": Workload(1, 8, ("ocd",)),
    "codit_clevrtex": Workload(2, 8),
    "codit_movi_e": Workload(1, 4),
    "sampling": Workload(1, 8),
    "segment": Workload(8, 256),
    "scores": Workload(32, 32, ("ocd", "eager")),
    "loader": Workload(1024, 1024, ("ocd", "eager"), batch_size_multiple=32),
}


def run_python(*arguments: str) -> str | None:
    """Returns the last line that a subprocess prints, or None if it fails.

    A process per measurement gives each the whole device and its own memory peak.
    """
    environment = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95", **os.environ, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    return None if result.returncode else result.stdout.splitlines()[-1]


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = make_parser("speed")
    add = parser.add_argument
    add("--parts", dest="workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add(
        "--sides",
        dest="implementations",
        nargs="+",
        choices=IMPLEMENTATIONS,
        help="default: ocd and eager, and on a GPU compiled for coda",
    )
    add("--batch_size", type=int, help="default: each workload's own")
    add("--steps", type=int, help="timed runs, after a warm-up (default: 2 on a CPU, else 5)")
    add("--size", type=int, default=512, choices=[64, 128, 256, 512])
    add("--precision", choices=["float32", "bfloat16"], help="default: as precision=auto")
    add("--remat", action="store_true", help="force rematerialization in CODA's step")
    add("--profile", metavar="DIR", help="trace one more run of ocd, for XProf")
    add("--json", action="store_true", help="print one JSON object")
    add("--quick", action="store_true", help="only count FLOPs")
    args = parser.parse_args(argv)
    for name in args.workloads:
        multiple = WORKLOADS[name].batch_size_multiple
        if (args.batch_size or 0) % multiple:
            parser.error(f"for {name}, --batch_size must be a multiple of {multiple}")
    return args


def make_settings(args: argparse.Namespace, platform: str, name: str) -> Settings:
    is_cpu = platform == "cpu"
    workload = WORKLOADS.get(name, Workload(1, 1))
    default_batch_size = workload.cpu_batch_size if is_cpu else workload.accelerator_batch_size
    return Settings(
        workload=name,
        batch_size=args.batch_size or default_batch_size,
        steps=args.steps or (2 if is_cpu else 5),
        size=args.size,
        precision=args.precision or ("float32" if is_cpu else "bfloat16"),
        remat=args.remat and name in ("coda", "coda_fast", "train"),
        platform=platform,
        profile_directory=args.profile,
    )


def select_implementations(args: argparse.Namespace, platform: str, name: str) -> list[str]:
    defaults = ["ocd"] if platform == "tpu" else ["ocd", "eager"]
    if platform == "gpu" and name == "coda":  # torch.compile takes minutes for each workload
        defaults.append("compiled")
    requested = args.implementations or defaults
    return [option for option in WORKLOADS[name].implementations if option in requested]


def measure_workload(settings: Settings, implementation: str) -> Metrics | None:
    print(f"Timing {settings.workload}: {implementation} ...", file=sys.stderr)
    precision = "bfloat16" if implementation == "bfloat16" else settings.precision
    settings = replace(settings, precision=precision, compiled=implementation == "compiled")
    module = "workloads" if implementation == "ocd" else "baseline"
    if settings.workload == "train":
        module = "training_command"
    metrics = json.loads(run_python("-m", f"benchmarks.speed.{module}", settings.to_json()) or "{}")
    print(metrics, file=sys.stderr)  # so that an interrupted run still shows them
    return metrics | {"batch_size": settings.batch_size} if metrics else None


def add_ratios(results: dict[str, dict[str, Any]], peak_tflop_per_second: float) -> None:
    for name, measurements in results.items():
        if metrics := measurements.get("ocd"):
            baselines = results.get(WORKLOADS[name].baseline or name, {})
            metrics["fraction_of_peak"] = metrics["tflop_per_second"] / peak_tflop_per_second
            metrics["speed_up"] = {
                implementation: metrics["images_per_second"] / baseline["images_per_second"]
                for implementation, baseline in baselines.items()
                if baseline and implementation != "ocd"
            }


def print_table(report: dict[str, Any]) -> None:
    print("{device}, {precision}; it peaks at {peak_tflop_per_second:.3g} TFLOP/s".format(**report))
    print(f"{'':26}batch  images/s  compile, s  peak GiB  of peak  speed-up")
    for name, measurements in report["parts"].items():
        for implementation, metrics in measurements.items():
            if not metrics:
                continue
            fraction = metrics.get("fraction_of_peak")
            ratios = (f"{x:.2f}x {baseline}" for baseline, x in metrics.get("speed_up", {}).items())
            print(
                f"{name:16}{implementation:10}{metrics['batch_size']:5}"
                f"{metrics['images_per_second']:10.3g}{metrics['compile_seconds']:12.0f}"
                f"{metrics['peak_gib']:10.1f}{f'{fraction:.0%}' if fraction else '':>9}"
                f"  {', '.join(ratios)}"
            )


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    if args.quick:
        from benchmarks.flops import count_recipe_tflop  # JAX would otherwise hold the device

        print(json.dumps(count_recipe_tflop(), indent=None if args.json else 2))
        return
    device_description = run_python("-c", PRINT_PLATFORM) or sys.exit("JAX does not start.")
    platform, _, device = device_description.partition(" ")
    peak_settings = replace(make_settings(args, platform, "peak"), steps=5)
    peak_metrics = measure_workload(peak_settings, "ocd") or sys.exit("ocd does not run.")
    results = {
        name: {
            implementation: measure_workload(make_settings(args, platform, name), implementation)
            for implementation in select_implementations(args, platform, name)
        }
        for name in args.workloads
    }
    add_ratios(results, peak_metrics["tflop_per_second"])
    report = {
        "device": device,
        "precision": peak_settings.precision,
        "size": args.size,
        "remat": args.remat,
        "peak_tflop_per_second": peak_metrics["tflop_per_second"],
        "parts": results,
    }
    if args.json:
        print(json.dumps(report))
    else:
        print_table(report)
    if failures := [
        f"{name} ({implementation})"
        for name, measurements in results.items()
        for implementation, metrics in measurements.items()
        if not metrics
    ]:
        sys.exit(
            f"Failed: {', '.join(failures)}. If memory ran out, lower --batch_size or add --remat."
        )
