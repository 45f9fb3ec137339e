#!/usr/bin/env python3
"""Submits a command as a Slurm job that saves and requeues itself. See docs/launch.md."""

import argparse
import shlex
import subprocess
import sys

STOP_MESSAGE = "Stopping at step"  # logged by `ocd train` after SIGTERM

# Slurm signals the tasks itself. Forwarding would not work: on SIGTERM, srun sends them SIGKILL.
JOB_TEMPLATE = """\
#!/bin/bash
trap : TERM  # outlive the tasks, which may be saving
unset OCD_CLUSTER
coordinator_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export OCD_COORDINATOR=$coordinator_host:$((20000 + SLURM_JOB_ID % 10000))
export OCD_HOSTS=$SLURM_JOB_NUM_NODES
export JAX_LOCAL_DEVICE_IDS={devices}  # under Slurm, JAX would take one GPU for each task

# Kept across requeues: the last step saved after SIGTERM, and the failures since that save.
state_file=ocd-$SLURM_JOB_ID.state
last_step=0 failure_count=0
if [ "${{SLURM_RESTART_COUNT:-0}}" -gt 0 ] && [ -s "$state_file" ]; then
    read -r last_step failure_count <"$state_file"
fi

# Copies the tasks' standard error, where `ocd train` reports the step that it stopped at.
stderr_copy=$(mktemp)
exec 3>&1
srun --ntasks-per-node=1 --export=ALL --kill-on-bad-exit=0 --wait={save_seconds} \\
    bash -c 'export OCD_HOST=$SLURM_PROCID; exec "$@"' task {command} 2>&1 >&3 3>&- |
    (trap '' TERM; tee "$stderr_copy" >&2)
status=${{PIPESTATUS[0]}}
step=$(grep -aoE '{stop_message} [0-9]+' "$stderr_copy" | tail -n 1 | tr -dc 0-9)
rm -f "$stderr_copy" "$state_file"
case $status in 0 | 1 | 2 | 130) exit $status ;; esac

# scancel also ends the tasks with SIGTERM, but by then the job is no longer RUNNING.
state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)
echo "Stopped with status $status in state $state"
if [ $status = 143 ] && [ "${{step:-0}}" -gt $last_step ]; then
    last_step=$step failure_count=0
else
    failure_count=$((failure_count + 1))
fi
if [ $failure_count -gt {restarts} ]; then
    echo "Not requeued: $failure_count consecutive attempts crashed or were stopped before a" \\
        "training step (--restarts={restarts}). After status 143, raise sbatch's --time." >&2
elif [ "$state" = RUNNING ]; then
    echo "$last_step $failure_count" >"$state_file" && scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        usage="%(prog)s --gpus-per-node=N [OPTION ...] [SBATCH_OPTION ...] -- COMMAND ...",
        epilog="Any other option goes to sbatch, and overrides this script's.",
        allow_abbrev=False,
    )
    add_argument = parser.add_argument
    add_argument(
        "--gpus-per-node", required=True, metavar="[TYPE:]N", help="all the GPUs of a node"
    )
    add_argument(
        "--save-seconds", type=int, default=300, help="seconds from SIGTERM to the time limit"
    )
    add_argument(
        "--restarts", type=int, default=5, help="consecutive requeues without training progress"
    )
    add_argument("--dry-run", action="store_true", help="print the job and submit nothing")
    argv = sys.argv[1:]
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args, sbatch_options = parser.parse_known_args(argv[:separator_index])
    command = argv[separator_index + 1 :]
    gpu_count = args.gpus_per_node.rpartition(":")[2]
    if not command:
        parser.error("give a command after --")
    if not gpu_count.isdecimal() or int(gpu_count) < 1:
        parser.error(f"--gpus-per-node must be N or TYPE:N with N >= 1, got {args.gpus_per_node}")
    if not 1 <= args.save_seconds <= 65535:
        parser.error(f"--save-seconds must be from 1 to 65535, got {args.save_seconds}")
    if args.restarts < 0:
        parser.error(f"--restarts must be at least 0, got {args.restarts}")

    job = JOB_TEMPLATE.format(
        devices=",".join(map(str, range(int(gpu_count)))),
        save_seconds=args.save_seconds,
        restarts=args.restarts,
        stop_message=STOP_MESSAGE,
        command=shlex.join(command),
    )
    sbatch = [
        "sbatch",
        "--job-name=ocd",
        "--exclusive",
        "--ntasks-per-node=1",
        f"--gpus-per-node={args.gpus_per_node}",
        f"--signal=TERM@{args.save_seconds}",
        "--requeue",
        "--output=ocd-%j.log",
        "--open-mode=append",
        *sbatch_options,
    ]
    if args.dry_run:
        print(f"{shlex.join(sbatch)} <<'END_OF_JOB'\n{job}END_OF_JOB")
        return 0
    try:
        return subprocess.run(sbatch, input=job, text=True).returncode
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
