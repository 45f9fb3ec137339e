"""The settings, timer and metrics that ocd's and PyTorch's workloads share."""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ml_collections import ConfigDict

from ocd.config.loading import load_preset

PRESETS = {
    "coda_fast": "coda_coco:fast",
    "codit_clevrtex": "codit_clevrtex",
    "codit_movi_e": "codit_movi_e",
}

Metrics = dict[str, float]


@dataclass(frozen=True)
class Settings:
    workload: str
    batch_size: int
    steps: int
    size: int  # CODA's image size; the other presets' sizes scale with it
    precision: str
    remat: bool  # if False, the preset's default applies
    platform: str
    compiled: bool = False  # PyTorch with torch.compile, channels-last and cached latents
    profile_directory: str | None = None

    @staticmethod
    def from_argv() -> "Settings":
        return Settings(**json.loads(sys.argv[1]))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def make_config(self) -> ConfigDict:
        config = load_preset(PRESETS.get(self.workload, "coda_coco"))[1]
        config.update(precision=self.precision, batch_size=self.batch_size)
        if self.remat:
            config.remat = True
        for section in (config.data, config.backbone):
            section.size = section.size * self.size // 512
        config.sampling.steps = 2 if self.platform == "cpu" else 25
        return config


@dataclass(frozen=True)
class Task:
    run: Callable[[], float]  # returns a summary of its result, and so waits for the device
    image_count: int  # per run
    flop_count: float = 0  # per run; 0 if not counted
    compile_seconds: float = 0  # spent before the first run
    extra_metrics: Metrics = field(default_factory=dict)


PrepareTask = Callable[[Settings, Path], Task]  # the path is a temporary directory


def measure_task(
    settings: Settings,
    prepare_task: PrepareTask,
    get_device_peak_bytes: Callable[[], int],
    after_timing: Callable[[Task], None] = lambda task: None,
) -> Metrics:
    """Runs a task once to warm up, and returns the metrics of the fastest of `steps` more runs."""
    read_clock = _get_cpu_seconds if settings.workload == "loader" else time.perf_counter
    durations = []
    with tempfile.TemporaryDirectory() as directory:
        task = prepare_task(settings, Path(directory))
        for _ in range(1 + settings.steps):
            start_time = read_clock()
            result = task.run()
            durations.append(read_clock() - start_time)
        after_timing(task)
    seconds = min(durations[1:])  # other work on the machine can only add time
    return {
        "images_per_second": task.image_count / seconds,
        "compile_seconds": task.compile_seconds + max(durations[0] - seconds, 0),
        "peak_gib": get_peak_gib(settings, get_device_peak_bytes),
        "tflop_per_second": task.flop_count / seconds / 1e12,
        "result": result,
        **task.extra_metrics,
    }


def get_peak_gib(settings: Settings, get_device_peak_bytes: Callable[[], int]) -> float:
    """Returns the device's peak memory, or the process's if it used no accelerator."""
    device_bytes = 0 if settings.platform == "cpu" else get_device_peak_bytes()
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    return (device_bytes or host_bytes) / 2**30


def _get_cpu_seconds() -> float:
    """Returns the CPU time of this process and its workers: a loader is measured per core."""
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + workers.ru_utime + workers.ru_stime
