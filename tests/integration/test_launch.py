"""The launch scripts, against mock programs that execute the nested shell commands."""

import contextlib
import json
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LAUNCH = Path(__file__).resolve().parents[2] / "launch"
TIMEOUT_SECONDS = 60
SPECIAL_ARGUMENTS = [
    "a  b",
    "it's",
    '"q"',
    "$HOME",
    "`id`",
    "$(id)",
    "x\ny",
    "",
    "--",
    "{id}",
    "\\",
    "*",
]
TRAIN = ["ocd", "train", "--workdir=gs://bucket/run", *SPECIAL_ARGUMENTS]
POD = ["pod", "--zone=z", "--accelerator-type=v4-16", "--runtime-version=r", "--poll=0.02"]

# $CLUSTER_ROOT/actions.json has an action for each attempt and host: an exit status, "save" (exit
# as ocd does after a signal), "hang" (ignore signals), or [exit status, text for stderr].
MOCK_OCD = """
import json, os, signal, sys, time
env = os.environ
cluster = env["CLUSTER_ROOT"]
host = int(env.get("WORKER") or env["OCD_HOST"])
start = sum(name.startswith(f"start-{host}-") for name in os.listdir(cluster))
action = json.load(open(f"{cluster}/actions.json"))[start][host]
if isinstance(action, list):
    action, message = action
    print(message, file=sys.stderr)
received = []
def record_signal(number, _):
    received.append(number)
    with open(f"{cluster}/signals-{host}", "a") as file:
        print(number, file=file)
signal.signal(signal.SIGINT, record_signal)
signal.signal(signal.SIGTERM, record_signal)
with open(f"{cluster}/new-{host}", "w") as file:
    json.dump(dict(env, args=sys.argv[1:], pid=os.getpid(), session=os.getsid(0)), file)
os.rename(f"{cluster}/new-{host}", f"{cluster}/start-{host}-{start}")
print("output of host", host, flush=True)
for _ in range(9000):
    if isinstance(action, int) and os.path.exists(f"{cluster}/start-{1 - host}-{start}"):
        sys.exit(action)
    if action == "save" and received:
        time.sleep(0.1)
        open(f"{cluster}/saved-{host}", "w").close()
        sys.exit(128 + received[0])
    time.sleep(0.01)
"""
MOCK_PROGRAMS = {
    # Two workers, each with its own HOME and none of the caller's environment.
    "gcloud": r"""
cd "$CLUSTER_ROOT"; echo "$3 $4" >>calls
state=$(cat state 2>/dev/null); node=$(cat node 2>/dev/null || echo READY)
case "$3 $4" in
"queued-resources list")
    printf 'projects/p/locations/z/queuedResources/pod2\tACTIVE\n'
    [ -z "$state" ] || printf 'projects/p/locations/z/queuedResources/pod\t%s\n' $state
    [ "$state" != PROVISIONING ] || echo ${OUTCOME:-ACTIVE} >state;;
"queued-resources create")
    [ -z "$state" ] || exit 1
    echo "$*" >created; mkdir worker0 worker1; echo PROVISIONING >state;;
"queued-resources delete")
    [[ "$*" = *--force*--quiet* ]] || exit 1
    for w in worker?; do
        flock -n $w/ocd-launch/lock true || kill -KILL -- -$(cat $w/ocd-launch/pid)
    done 2>/dev/null
    rm -rf worker? state node;;
"tpu-vm describe") echo $node;;
"tpu-vm scp") for w in worker?; do cp "$5" "$w/${6#pod:}"; done;;
"tpu-vm ssh")
    [ "$state $node" = "ACTIVE READY" ] || exit 1
    for word; do case $word in --command=*) script=${word#*=};; --worker=*) to=${word#*=};; esac
    done
    for i in ${to/all/0 1}; do
        env -i PATH="$PATH" CLUSTER_ROOT="$CLUSTER_ROOT" HOME="$CLUSTER_ROOT/worker$i" WORKER=$i \
            bash --norc -c "$script" || exit
    done;;
*) exit 2;;
esac""",
    # The system Python installs uv, uv creates a venv, and its pip installs ocd.
    "python3": 'mkdir -p uv/bin; cp "$CLUSTER_ROOT/bin/mock-uv" uv/bin/uv',
    "mock-uv": r"""
echo "$*" >>"$CLUSTER_ROOT/uv-calls"
mkdir -p venv/bin; cp "$CLUSTER_ROOT/bin/mock-pip" venv/bin/pip""",
    "mock-pip": '[ $1 = --version ] || echo "$*" $(ls) $(cat tracked) >>"$CLUSTER_ROOT/installs"',
    "sbatch": r"""
printf '%s\n' "$@" >"$CLUSTER_ROOT/options"; cat >"$CLUSTER_ROOT/job"
echo RUNNING >"$CLUSTER_ROOT/state"; cd "$CLUSTER_ROOT"
SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2 SLURM_JOB_NODELIST='n[1-2]' bash "$CLUSTER_ROOT/job" &
echo $! >"$CLUSTER_ROOT/batch"; wait $!""",
    "srun": r"""
while [[ $1 = --* ]]; do shift; done
SLURM_PROCID=0 "$@" & a=$!; SLURM_PROCID=1 "$@" & b=$!
trap 'kill -KILL $a $b' TERM
wait $a; a=$?; wait $b; b=$?; exit $((a > b ? a : b))""",
    "scontrol": r"""
if [ "$*" = "show hostnames n[1-2]" ]; then printf 'n1\nn2\n'
else echo "$*" >>"$CLUSTER_ROOT/calls"; fi
""",
    "squeue": 'cat "$CLUSTER_ROOT/state"',
    "nvidia-smi": "for i in 0 1 2 3; do echo GPU $i: card; done",
}


class MockCluster:
    def __init__(self, path):
        self.path = path
        self.processes = []
        self.env = {
            "PATH": f"{path}/bin:/usr/bin:/bin",
            "HOME": str(path),
            "CLUSTER_ROOT": str(path),
        }
        (path / "bin").mkdir()
        programs = {name: f"#!/bin/bash\n{text}\n" for name, text in MOCK_PROGRAMS.items()}
        for name, text in (programs | {"ocd": f"#!{sys.executable} -S\n{MOCK_OCD}"}).items():
            (path / "bin" / name).write_text(text)
            (path / "bin" / name).chmod(0o755)
        self.checkout = path / "checkout"
        shutil.copytree(LAUNCH, self.checkout / "launch")
        (self.checkout / "tracked").write_text("original")
        (self.checkout / "untracked").write_text("")
        (self.checkout / ".python-version").write_text("3.98\n")
        (self.checkout / "pyproject.toml").write_text("")
        setup = "git init -q && git add tracked .python-version pyproject.toml"
        subprocess.run(setup, shell=True, cwd=self.checkout, env=self.env, check=True)

    def write_actions(self, *attempts):
        (self.path / "actions.json").write_text(json.dumps(attempts))

    def start_launcher(self, script, *arguments, **env):
        command = [sys.executable, "-S", self.checkout / "launch" / f"{script}.py", *arguments]
        with open(self.path / "output", "w") as output_file:
            process = subprocess.Popen(
                command,
                env=self.env | env,
                stdout=output_file,
                stderr=output_file,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def run_launcher(self, *arguments, **env):
        return self.start_launcher(*arguments, **env).wait(TIMEOUT_SECONDS)

    def read_file(self, name):
        return (self.path / name).read_text() if (self.path / name).exists() else ""

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.read_file("output")
            time.sleep(0.01)

    def wait_for_hosts(self, start=0):
        names = [f"start-{host}-{start}" for host in (0, 1)]
        self.wait_until(lambda: all(map(self.read_file, names)))
        return [json.loads(self.read_file(name)) for name in names]

    def count_starts(self):
        return len(list(self.path.glob("start-0-*")))


@pytest.fixture
def cluster(tmp_path):
    # If pytest is a background job, SIGINT is ignored, and subprocesses would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cluster = MockCluster(tmp_path)
    yield cluster
    for process in cluster.processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    for path in tmp_path.glob("start-*"):
        pid = json.loads(path.read_text())["pid"]
        with contextlib.suppress(OSError):
            if bytes(tmp_path) in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, signal.SIGKILL)


LOCAL = ["local", "--processes=2", "--cpu-devices=3"]
SLURM = ["slurm", "--gpus-per-node=h100:4", "--nodes=2"]


def test_local_sets_cluster_variables(cluster):
    cluster.write_actions([0, 0])
    assert cluster.run_launcher(*LOCAL, "--", *TRAIN, OCD_CLUSTER="left over") == 0
    hosts = cluster.wait_for_hosts()
    assert hosts[0]["OCD_COORDINATOR"] == hosts[1]["OCD_COORDINATOR"]
    for host in hosts:
        assert host["args"] == TRAIN[1:] and "OCD_CLUSTER" not in host
        assert host["OCD_COORDINATOR"].startswith("127.0.0.1:") and host["OCD_HOSTS"] == "2"
        assert (host["JAX_PLATFORMS"], host["JAX_NUM_CPU_DEVICES"]) == ("cpu", "3")


@pytest.mark.parametrize(
    ("env", "expected_devices"),
    [({}, ["0,1", "2,3"]), ({"CUDA_VISIBLE_DEVICES": "5,7"}, ["5", "7"])],
)
def test_local_divides_the_gpus(cluster, env, expected_devices):
    cluster.write_actions([0, 0])
    assert cluster.run_launcher("local", "--processes=2", "--", "ocd", **env) == 0
    assert [host["CUDA_VISIBLE_DEVICES"] for host in cluster.wait_for_hosts()] == expected_devices


@pytest.mark.parametrize(("sent", "received"), [(2, 2), (15, 15), (1, 15)])
def test_local_forwards_a_signal_once(cluster, sent, received):
    cluster.write_actions(["save", "save"])
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup
    process = cluster.start_launcher(*LOCAL, "--", "ocd")
    signal.signal(signal.SIGHUP, before)
    assert all(host["session"] != process.pid for host in cluster.wait_for_hosts())
    os.killpg(process.pid, sent)  # as a terminal does
    assert process.wait(TIMEOUT_SECONDS) == 128 + received
    assert cluster.read_file("signals-0") == cluster.read_file("signals-1") == f"{received}\n"


@pytest.mark.parametrize(("actions", "status"), [(["hang", 2], 2), ([134, "hang"], 134)])
def test_local_returns_status_of_failed_process_after_killing_others(cluster, actions, status):
    cluster.write_actions(actions)
    assert cluster.run_launcher(*LOCAL, "--grace=0.1", "--", "ocd") == status


@pytest.mark.parametrize("status", [0, 1, 2, 130])
def test_slurm_runs_tasks_and_returns_their_status(cluster, status):
    cluster.write_actions([0, status])
    assert cluster.run_launcher(*SLURM, "--comment", "a b", "--", *TRAIN) == status
    for host in cluster.wait_for_hosts():
        assert host["args"] == TRAIN[1:] and host["JAX_LOCAL_DEVICE_IDS"] == "0,1,2,3"
        assert (host["OCD_COORDINATOR"], host["OCD_HOSTS"]) == ("n1:20007", "2")
    options = cluster.read_file("options").splitlines()
    assert {"--requeue", "--open-mode=append", "--signal=TERM@300"} < set(options)
    assert options[-3:] == ["--nodes=2", "--comment", "a b"]
    assert not cluster.read_file("calls")


@pytest.mark.parametrize("cancelled", [False, True])
def test_slurm_waits_for_the_save_and_requeues_unless_cancelled(cluster, cancelled):
    cluster.write_actions(["save", "save"])
    process = cluster.start_launcher(*SLURM, "--", "ocd")
    pids = [host["pid"] for host in cluster.wait_for_hosts()]
    if cancelled:
        (cluster.path / "state").write_text("COMPLETING")
        pids.append(int(cluster.read_file("batch")))
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    assert process.wait(TIMEOUT_SECONDS) == 143
    assert len(list(cluster.path.glob("saved-*"))) == 2 and "Stopped" in cluster.read_file("output")
    assert cluster.read_file("calls") == ("" if cancelled else "requeue 7\n")


def run_slurm_attempts(cluster, actions, *options):
    """Runs the job again after each requeue, as Slurm does. Returns the number of attempts."""
    cluster.write_actions(*([action, 0] for action in actions))
    cluster.run_launcher(*SLURM, *options, "--", "ocd")
    while cluster.read_file("calls").count("requeue 7") == cluster.count_starts():
        cluster.run_launcher(
            *SLURM, *options, "--", "ocd", SLURM_RESTART_COUNT=str(cluster.count_starts())
        )
    return cluster.count_starts()


def stop_at_step(step):
    return [143, f"\r 5%|#  | 9/200\rStopping at step {step}. The same command resumes from there."]


def test_slurm_requeues_crashed_job_until_it_finishes(cluster):
    assert run_slurm_attempts(cluster, [134, 3, 0, 0]) == 3
    assert not list(cluster.path.glob("*.state"))


@pytest.mark.parametrize("status", [134, 143], ids=["crash", "time limit before first step"])
def test_slurm_limits_requeues_without_progress(cluster, status):
    assert run_slurm_attempts(cluster, [status] * 4 + [0], "--restarts=2") == 3
    assert "--restarts=2" in cluster.read_file("output")


def test_slurm_progress_resets_failure_count(cluster):
    actions = [134, stop_at_step(9), stop_at_step(10), 134, stop_at_step(11), 0]
    assert run_slurm_attempts(cluster, actions, "--restarts=1") == len(actions)


def test_slurm_does_not_count_repeated_step_as_progress(cluster):
    assert run_slurm_attempts(cluster, [stop_at_step(9)] * 4 + [0], "--restarts=1") == 3
    assert "Stopping at step 9" in cluster.read_file("output")


def test_slurm_ignores_state_file_of_earlier_job_with_same_id(cluster):
    (cluster.path / "ocd-7.state").write_text("0 5\n")
    assert run_slurm_attempts(cluster, [134, 0]) == 2


def test_slurm_stop_message_is_logged_by_trainer():
    message = runpy.run_path(LAUNCH / "slurm.py")["STOP_MESSAGE"]
    sources = (LAUNCH.parent / "ocd/training").glob("*.py")
    assert any(f'"{message} %d' in source.read_text() for source in sources)


def test_tpu_install_reuses_environment_of_pinned_python(cluster):
    assert cluster.run_launcher("tpu", "create", *POD) == 0
    assert (
        cluster.run_launcher("tpu", "install", *POD)
        == cluster.run_launcher("tpu", "install", *POD)
        == 0
    )
    assert (
        cluster.read_file("uv-calls") == "venv --seed --python=3.98 venv\n" * 2
    )  # once per worker


@pytest.mark.parametrize(
    "changed_file",
    ["checkout/.python-version", "checkout/pyproject.toml", "worker0/ocd-launch/venv/bin/pip"],
)
def test_tpu_install_replaces_stale_environment(cluster, changed_file):
    assert (
        cluster.run_launcher("tpu", "create", *POD)
        == cluster.run_launcher("tpu", "install", *POD)
        == 0
    )
    (stale_file := cluster.path / "worker0/ocd-launch/venv/stale").touch()
    (cluster.path / changed_file).write_text("3.99\n")
    assert cluster.run_launcher("tpu", "install", *POD) == 0
    assert not stale_file.exists()


def test_tpu_subcommands_manage_pod_lifecycle(cluster):
    cluster.write_actions(["hang", "hang"])
    assert cluster.run_launcher("tpu", "create", *POD, "--create-flag=--reserved") == 0
    assert cluster.read_file("state") == "ACTIVE\n"
    assert "--reserved" in cluster.read_file("created") and "--spot" not in cluster.read_file(
        "created"
    )
    assert cluster.run_launcher("tpu", "install", *POD) == 0
    assert (
        cluster.read_file("installs")
        == "install --quiet .[tpu] pyproject.toml tracked original\n" * 2
    )
    run = ["tpu", "run", *POD, "--env=OCD_CACHE=gs://b/a $c", "--", *TRAIN]
    process = cluster.start_launcher(*run, HF_TOKEN="secret")
    assert process.wait(TIMEOUT_SECONDS) == 0
    for host in cluster.wait_for_hosts():
        assert host["args"] == TRAIN[1:] and host["session"] != process.pid
        assert (host["OCD_CLUSTER"], host["OCD_CACHE"]) == ("tpu", "gs://b/a $c")
        assert "secret" not in str(host)
    assert cluster.run_launcher(*run) == 0 and "running already" in cluster.read_file("output")
    assert cluster.run_launcher("tpu", "install", *POD) == 1
    assert cluster.run_launcher("tpu", "watch", *POD, "--", "ocd", "other") == 1
    assert "another command" in cluster.read_file("output")
    assert cluster.run_launcher("tpu", "logs", *POD, "--worker=1") == 0
    assert cluster.read_file("output") == "output of host 1\n"
    assert cluster.run_launcher("tpu", "delete", *POD) == 0
    assert not cluster.read_file("state") and cluster.count_starts() == 1


@pytest.mark.parametrize(("file", "state"), [("state", "SUSPENDED"), ("node", "PREEMPTED")])
def test_tpu_watch_restarts_after_preemption(cluster, file, state):
    cluster.write_actions(["hang", "hang"], [0, 0])
    process = cluster.start_launcher("tpu", "watch", *POD, "--spot", "--restarts=0", "--", *TRAIN)
    cluster.wait_for_hosts()
    (cluster.checkout / "tracked").write_text("edited")
    (cluster.path / "next").write_text(state)
    (cluster.path / "next").rename(cluster.path / file)
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert [host["args"] for host in cluster.wait_for_hosts(1)] == [TRAIN[1:]] * 2
    assert cluster.read_file("calls").count("create") == 2 and "--spot" in cluster.read_file(
        "created"
    )
    assert cluster.read_file("installs").count("original") == 4


def test_tpu_watch_attaches_to_running_command(cluster):
    cluster.write_actions(["save", "save"], [0, 0])
    first = cluster.start_launcher("tpu", "watch", *POD, "--", *TRAIN)
    hosts = cluster.wait_for_hosts()
    os.killpg(first.pid, signal.SIGINT)
    assert first.wait(TIMEOUT_SECONDS) == 130
    (cluster.path / "calls").write_text("")
    second = cluster.start_launcher("tpu", "watch", *POD, "--", *TRAIN)
    cluster.wait_until(lambda: cluster.read_file("calls").count("list") > 1)
    for host in hosts:
        os.kill(host["pid"], signal.SIGTERM)
    assert second.wait(TIMEOUT_SECONDS) == 0 and "scp" not in cluster.read_file("calls")


@pytest.mark.parametrize(
    ("actions", "status"),
    [([["hang", 2]], 2), ([[134, "hang"], [0, 0]], 0), ([[134, 134], [134, 134]], 3)],
)
def test_tpu_watch_restarts_only_crashes_up_to_limit(cluster, actions, status):
    cluster.write_actions(*actions)
    assert cluster.run_launcher("tpu", "watch", *POD, "--restarts=1", "--", *TRAIN) == status
    assert cluster.count_starts() == len(actions)


def test_tpu_watch_limits_retries_of_failed_request(cluster):
    assert (
        cluster.run_launcher("tpu", "watch", *POD, "--poll=0", "--", *TRAIN, OUTCOME="FAILED") == 1
    )
    assert cluster.read_file("calls").count("create") == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tpu", "watch", *POD, "--", "ocd", "train"], "preemption deletes"),
        (["tpu", "watch", *POD, "--", *TRAIN[:3], "--workdir", "runs/a"], "preemption deletes"),
        (["tpu", "watch", *POD, "--", "python", "-m", "ocd.main"], "preemption deletes"),
        (["tpu", "run", *POD, "--env=HF_TOKEN", "--", "ocd"], "--env takes"),
        (["slurm", "--gpus-per-node=all", "--", "ocd"], "must be N"),
        ([*SLURM, "--restarts=-1", "--", "ocd"], "--restarts must be at least 0"),
        (["local", "--processes=3", "--", "ocd"], "cannot divide 4 GPUs"),
        ([*LOCAL, "--", "no-such-program"], "No such file"),
    ],
)
def test_launcher_rejects_invalid_arguments(cluster, arguments, message):
    assert cluster.run_launcher(*arguments) == 2 and message in cluster.read_file("output")
    assert not cluster.read_file("calls")


@pytest.mark.parametrize("arguments", [LOCAL, SLURM, ["tpu", "watch", *POD]])
def test_dry_run_prints_command_without_running_it(cluster, arguments):
    cluster.write_actions([0, 0])
    assert cluster.run_launcher(*arguments, "--dry-run", "--", *TRAIN) == 0
    assert not (
        cluster.read_file("calls") or cluster.read_file("options") or cluster.count_starts()
    )
    printed = cluster.read_file("output")
    if arguments[0] == "tpu":
        printed = shlex.split(printed[printed.rindex("gcloud compute") :])[8]
    assert shlex.join(TRAIN) in printed
