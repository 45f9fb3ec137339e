#!/usr/bin/env python3
"""Runs a command on a Cloud TPU pod, and again after a preemption. See docs/launch.md."""

import argparse
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TERMINAL_STATES = ("FAILED", "SUSPENDED", "PREEMPTED", "TERMINATED")
MAX_CONSECUTIVE_GCLOUD_FAILURES = 10

# These scripts run in ~/ocd-launch on each worker. gcloud retries one whose connection drops, so
# each is idempotent. The user's command holds `lock` while it runs. INSTALL_SCRIPT replaces an
# environment that is broken, or was built from another .python-version or pyproject.toml.
INSTALL_SCRIPT = """flock -n lock true || { echo 'A command is running' >&2; exit 1; }
rm -rf src status; mkdir src; tar -xzf ~/ocd-launch.tar.gz -C src
cat src/.python-version src/pyproject.toml >requested
if ! cmp -s requested venv/installed || ! venv/bin/pip --version >/dev/null 2>&1; then
    rm -rf uv venv; python3 -m pip install --quiet --target=uv uv
    uv/bin/uv venv --seed --python="$(cat src/.python-version)" venv
fi
(cd src; ../venv/bin/pip install --quiet '.[tpu]')
mv requested venv/installed"""
RUN_SCRIPT = """exec 9>lock; flock -n 9 || {{ echo 'A command is running already'; exit 0; }}
rm -f status; echo {id} >id; export PATH="$PWD/venv/bin:$PATH"
setsid bash -c '(cd src && exec "$@"); echo $? >ended; mv ended status' run {command} \\
    </dev/null >>log 2>&1 &
echo $! >pid"""
STATUS_SCRIPT = """if flock -n lock true; then state=lost
elif [ "$(cat id)" = {id} ]; then state=running; else state=busy; fi
echo "ocd-status=$(cat status 2>/dev/null || echo $state)"
"""
KILL_SCRIPT = "flock -n lock true || kill -KILL -- -$(cat pid) || true; flock -w 120 lock true"


class Pod:
    """A queued resource and its node, controlled through gcloud."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        variables = ["OCD_CLUSTER=tpu", "PYTHONUNBUFFERED=1", *args.env]
        self.command = shlex.join(["env", *variables, *args.command])
        self.command_id = zlib.crc32(self.command.encode())

    def run_gcloud(self, *arguments: str, capture_output: bool = False) -> str:
        command_line = [
            "gcloud",
            "compute",
            "tpus",
            *arguments,
            f"--zone={self.args.zone}",
            "--quiet",
        ]
        command_line += [f"--project={self.args.project}"] if self.args.project else []
        if self.args.dry_run:
            print(shlex.join(command_line))
            return ""
        pipe = subprocess.PIPE if capture_output else None
        process = subprocess.run(
            command_line, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True
        )
        if process.returncode:  # without the arguments, which may hold a token
            raise ChildProcessError(
                f"gcloud {arguments[0]} {arguments[1]} failed. {process.stderr or ''}"
            )
        return process.stdout or ""

    def run_ssh(self, script: str, worker: str = "all", capture_output: bool = False) -> str:
        script = f"set -e; mkdir -p ~/ocd-launch; cd ~/ocd-launch\n{script}"
        keepalive_flag = "--ssh-flag=-oServerAliveInterval=30"  # detects a preempted worker
        flags = [f"--worker={worker}", keepalive_flag, f"--command={script}"]
        return self.run_gcloud(
            "tpu-vm", "ssh", self.args.name, *flags, capture_output=capture_output
        )

    def get_state(self) -> str:
        # Unlike describe, list distinguishes a missing resource from a failed call.
        listing = self.run_gcloud(
            "queued-resources", "list", "--format=value(name,state.state)", capture_output=True
        )
        states = {
            fields[0].split("/")[-1]: fields[-1] for fields in map(str.split, listing.splitlines())
        }
        state = states.get(self.args.name, "MISSING")
        if state != "ACTIVE":
            return state
        node_state = self.run_gcloud(
            "tpu-vm", "describe", self.args.name, "--format=value(state)", capture_output=True
        )
        return node_state.strip() if node_state.strip() in TERMINAL_STATES else state

    def create_resource(self) -> None:
        args = self.args
        is_requested = False
        flags = [f"--node-id={args.name}", f"--accelerator-type={args.accelerator_type}"]
        flags.append(f"--runtime-version={args.runtime_version}")
        if args.spot:
            flags.append("--spot")
        while (state := self.get_state()) != "ACTIVE":
            print(f"# {args.name} is {state}", flush=True)
            if state == "FAILED" and is_requested:
                raise ChildProcessError(f"The queued resource {args.name} is in state FAILED.")
            if state in TERMINAL_STATES:
                self.delete_resource()
            if state in (*TERMINAL_STATES, "MISSING"):
                self.run_gcloud("queued-resources", "create", args.name, *flags, *args.create_flag)
                is_requested = True
            if args.dry_run:
                return
            time.sleep(args.poll)

    def install_package(self, archive: Path) -> None:
        target = f"{self.args.name}:ocd-launch.tar.gz"
        self.run_gcloud("tpu-vm", "scp", str(archive), target, "--worker=all")
        self.run_ssh(INSTALL_SCRIPT)

    def start_command(self) -> None:
        self.run_ssh(RUN_SCRIPT.format(id=self.command_id, command=self.command))

    def print_logs(self) -> None:
        follow_flag = "-F" if self.args.follow else ""
        self.run_ssh(f"tail -n {self.args.lines} {follow_flag} log", self.args.worker)

    def delete_resource(self) -> None:
        self.run_gcloud("queued-resources", "delete", self.args.name, "--force")

    def get_exit_statuses(self) -> set[str]:
        output = self.run_ssh(STATUS_SCRIPT.format(id=self.command_id), capture_output=True)
        return set(re.findall(r"ocd-status=(\w+)", output))

    def watch_command(self, archive: Path) -> int:
        """Restarts the command after preemptions and crashes, and returns the exit status."""
        is_started = False
        crash_count = 0
        failure_count = 0
        while True:
            try:
                if self.get_state() != "ACTIVE":
                    is_started = False
                    crash_count = 0
                    self.create_resource()
                statuses = self.get_exit_statuses()
                if "busy" in statuses:
                    sys.exit("The pod is running another command.")
                if not is_started and "running" not in statuses:
                    self.install_package(archive)
                    self.start_command()
                elif statuses == {"0"}:
                    return 0
                elif statuses - {"0", "running"}:
                    if "running" in statuses:  # other workers may be saving or logging the error
                        time.sleep(3 * self.args.poll)
                        statuses = self.get_exit_statuses()
                    print(f"# The workers' statuses: {', '.join(sorted(statuses))}", flush=True)
                    self.run_ssh(f"tail -n 20 log || true; {KILL_SCRIPT}")
                    if user_error_statuses := statuses & {"1", "2"}:
                        return int(min(user_error_statuses))
                    crash_count += 1
                    if crash_count > self.args.restarts:
                        return 3
                    self.start_command()
                is_started = True
                failure_count = 0
            except ChildProcessError as error:  # often caused by a preemption
                failure_count += 1
                if failure_count == MAX_CONSECUTIVE_GCLOUD_FAILURES:
                    raise
                print(error, file=sys.stderr)
            if self.args.dry_run:
                return 0
            time.sleep(self.args.poll)


def create_archive(archive: Path) -> None:
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    with tarfile.open(archive, "w:gz") as tar:
        for name in names:
            if (ROOT / name).is_file():
                tar.add(ROOT / name, name)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Put the command after --.")
    add_argument = parser.add_argument
    add_argument("subcommand", choices=["create", "install", "run", "watch", "logs", "delete"])
    add_argument("name", help="the name of both the queued resource and its node")
    add_argument("--zone", required=True)
    add_argument("--project")
    add_argument("--accelerator-type", help="create, watch")
    add_argument("--runtime-version", help="create, watch")
    add_argument("--spot", action="store_true", help="create, watch (default: on demand)")
    add_argument(
        "--create-flag", action="append", default=[], help="create, watch: passed to gcloud"
    )
    add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="run, watch")
    add_argument("--restarts", type=int, default=5, help="watch: after crashes, on each pod")
    add_argument("--poll", type=float, default=60, help="create, watch: seconds between checks")
    add_argument("--worker", default="all", help="logs")
    add_argument("--lines", type=int, default=50, help="logs")
    add_argument("--follow", action="store_true", help="logs")
    add_argument("--dry-run", action="store_true", help="print the gcloud commands and run none")
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    args = parser.parse_args(
        arguments[:separator_index], argparse.Namespace(command=arguments[separator_index + 1 :])
    )
    if bool(args.command) != (args.subcommand in ("run", "watch")):
        parser.error("run and watch require a command after --, and the others take none")
    if args.subcommand in ("create", "watch") and not (
        args.accelerator_type and args.runtime_version
    ):
        parser.error(f"{args.subcommand} needs --accelerator-type and --runtime-version")
    if not all(re.match(r"[A-Za-z_]\w*=", setting) for setting in args.env):
        parser.error("--env takes NAME=VALUE")
    if args.subcommand == "watch" and {"train", "ocd.main"} & set(args.command):
        train = argparse.ArgumentParser(add_help=False)
        train.add_argument("--workdir", default="")
        if not train.parse_known_args(args.command)[0].workdir.startswith("gs://"):
            parser.error("preemption deletes a pod's disks: train with --workdir=gs://...")
    return args


def main() -> int:
    args = parse_arguments(sys.argv[1:])
    pod = Pod(args)
    if args.subcommand not in ("install", "watch"):
        subcommands = {
            "create": pod.create_resource,
            "run": pod.start_command,
            "logs": pod.print_logs,
            "delete": pod.delete_resource,
        }
        subcommands[args.subcommand]()
        return 0
    with tempfile.TemporaryDirectory() as directory:
        archive = Path(directory, "ocd.tar.gz")
        if not args.dry_run:
            create_archive(archive)  # once, so that a restarted run excludes later edits
        if args.subcommand == "watch":
            return pod.watch_command(archive)
        pod.install_package(archive)
        return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
