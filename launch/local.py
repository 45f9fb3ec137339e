#!/usr/bin/env python3
"""Runs a command as several connected processes on this machine. See docs/launch.md."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

GRACEFUL_STOP_STATUSES = (130, 143)  # `ocd train` saved a checkpoint after SIGINT or SIGTERM
SAVE_TIMEOUT_SECONDS = 180


def list_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    try:
        listing = subprocess.check_output(["nvidia-smi", "-L"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return [str(i) for i in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def make_environments(process_count: int, cpu_devices: int | None) -> list[dict[str, str]]:
    """Returns each process's environment variables: its devices, index and coordinator."""
    if cpu_devices:
        device_variables = [
            {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(cpu_devices)}
        ] * process_count
    else:
        gpus = list_gpus()
        gpus_per_process, remainder = divmod(len(gpus), process_count)
        if remainder or not gpus_per_process:
            raise ValueError(
                f"cannot divide {len(gpus)} GPUs by --processes={process_count}; see --cpu-devices"
            )
        gpu_groups = [gpus[i : i + gpus_per_process] for i in range(0, len(gpus), gpus_per_process)]
        device_variables = [{"CUDA_VISIBLE_DEVICES": ",".join(group)} for group in gpu_groups]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster_variables = {
            "OCD_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}",
            "OCD_HOSTS": str(process_count),
        }
    return [
        cluster_variables | {"OCD_HOST": str(i)} | variables
        for i, variables in enumerate(device_variables)
    ]


def supervise_processes(
    children: list[subprocess.Popen[bytes]], received_signals: list[int], grace_seconds: float
) -> int:
    """Forwards signals until all `children` exit, and returns the most informative status."""
    running = list(children)
    statuses = []
    signalled = False
    deadline = float("inf")
    while running:
        time.sleep(0.05)
        for child in [child for child in running if child.poll() is not None]:
            running.remove(child)
            code = child.returncode
            statuses.append(code if code >= 0 else 128 - code)
            if code:
                # After a graceful stop, process 0 may still be writing the checkpoint.
                timeout = (
                    max(grace_seconds, SAVE_TIMEOUT_SECONDS)
                    if code in GRACEFUL_STOP_STATUSES
                    else grace_seconds
                )
                deadline = min(deadline, time.monotonic() + timeout)
        if any(statuses) and not signalled and not received_signals:
            received_signals.append(signal.SIGTERM)
        while received_signals:
            signal_number = received_signals.pop(0)
            signalled = True
            for child in running:
                child.send_signal(signal_number)
        if time.monotonic() > deadline:
            for child in running:
                kill_process_group(child)
    # Priority: a user error (1 or 2), then the first crash, then a graceful stop.
    return min(
        statuses,
        key=lambda status: (status == 0, status in GRACEFUL_STOP_STATUSES, status not in (1, 2)),
    )


def kill_process_group(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("--processes", type=int, required=True)
    add_argument(
        "--cpu-devices", type=int, help="simulated devices per process (default: divide the GPUs)"
    )
    add_argument(
        "--grace",
        type=float,
        default=30,
        help="seconds from a failure until the other processes are killed",
    )
    add_argument("--dry-run", action="store_true", help="print the commands and start none")
    add_argument("command", nargs="+", help="the command to run, after --")
    args = parser.parse_args()
    if args.processes < 1 or (args.cpu_devices is not None and args.cpu_devices < 1):
        parser.error("--processes and --cpu-devices must be at least 1")
    try:
        environments = make_environments(args.processes, args.cpu_devices)
    except ValueError as error:
        parser.error(str(error))
    if args.dry_run:
        for variables in environments:
            print(shlex.join(["env", *(f"{k}={v}" for k, v in variables.items()), *args.command]))
        return 0

    received_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(
            signal_number, lambda signal_number, _: received_signals.append(signal_number)
        )
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # SIGHUP stays ignored under nohup
        signal.signal(signal.SIGHUP, lambda *_: received_signals.append(signal.SIGTERM))
    inherited = {k: v for k, v in os.environ.items() if k != "OCD_CLUSTER"}
    children = []
    try:
        for variables in environments:
            # In a new session, a child receives SIGINT only from this process, not the terminal.
            child = subprocess.Popen(
                args.command,
                env=inherited | variables,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            children.append(child)
        return supervise_processes(children, received_signals, args.grace)
    except OSError as error:
        parser.error(str(error))
    finally:
        for child in children:
            kill_process_group(child)


if __name__ == "__main__":
    sys.exit(main())
