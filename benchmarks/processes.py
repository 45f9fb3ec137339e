"""Measures a subprocess's time and memory."""

import subprocess
import time
from typing import Any, NamedTuple

import psutil


class ProcessProfile(NamedTuple):
    seconds: float
    peak_mib: float
    worker_peak_mib: float  # of the largest child process


def profile_process(command: list[Any]) -> ProcessProfile:
    start_time = time.monotonic()
    peak_bytes = worker_peak_bytes = 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            for child in process.children():
                worker_peak_bytes = max(worker_peak_bytes, child.memory_info().rss)
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    seconds = time.monotonic() - start_time
    return ProcessProfile(seconds, peak_bytes / 2**20, worker_peak_bytes / 2**20)
