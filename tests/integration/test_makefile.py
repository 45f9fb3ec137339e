"""The Makefile's choice of interpreter, with mock interpreters and a mock uv on PATH."""

import shutil
import subprocess

import pytest
from support import ROOT

VERSION = (ROOT / ".python-version").read_text().strip()
NEWER_VERSION = f"3.{int(VERSION.removeprefix('3.')) + 1}"
MOCK_PYTHON = """
case "$*" in
"-c import ensurepip") {has_ensurepip};;
-c*) echo {version};;
"-m venv "*)
    {has_ensurepip} || exit
    mkdir -p "$3/bin"; touch "$3/pyvenv.cfg"; cp "$0" "$3/bin/python"
    for name in pip pytest; do cp "$MOCK_TOOL" "$3/bin/$name"; done;;
*) echo "python{version} $*" >>calls;;
esac"""
MOCK_TOOL = '[ "$1" = --version ] || echo "${0##*/} $*" >>calls'
MOCK_UV = """
[ "$1" != --version ] || exit 0
command=$1
while [ "$1" != --python ]; do shift; done
[ -x "downloads/python$2" ] || { echo "uv: download failed" >&2; exit 2; }
[ "$command" != venv ] || "downloads/python$2" -m venv .venv"""
FAILING_SHIM = "echo 'pyenv: command not found' >&2; exit 127"
DEMO_CALLS = ["pip install --editable .", f"python{VERSION} -m ocd.main --config=configs/demo.py"]


class Checkout:
    """A copy of the build files. PATH has first/, bin/ and coreutils, and python3 is too new."""

    def __init__(self, path):
        self.path = path
        shutil.copytree(ROOT / "scripts", path / "scripts")
        for name in ("Makefile", ".python-version", "pyproject.toml"):
            shutil.copy(ROOT / name, path)
        self.write_script("mock-tool", MOCK_TOOL)
        self.write_python("bin/python3", NEWER_VERSION)
        for name in ("make", "sh", "cat", "cp", "mkdir", "rm", "sed", "touch"):
            (path / "bin" / name).symlink_to(shutil.which(name))

    def write_script(self, name, body):
        (script := self.path / name).parent.mkdir(exist_ok=True)
        script.write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)

    def write_python(self, name, version=VERSION, has_ensurepip=True):
        self.write_script(
            name, MOCK_PYTHON.format(version=version, has_ensurepip=str(has_ensurepip).lower())
        )

    def run_make(self, *arguments, path_prefix="first"):
        """Returns the completed process, and the calls that the mock programs recorded."""
        (self.path / "calls").write_text("")
        environment = {
            "PATH": f"{self.path / path_prefix}:{self.path}/bin",
            "MOCK_TOOL": str(self.path / "mock-tool"),
        }
        process = subprocess.run(
            ["make", *arguments], cwd=self.path, env=environment, capture_output=True, text=True
        )
        return process, (self.path / "calls").read_text().splitlines()

    def get_calls(self, *arguments, **options):
        process, calls = self.run_make(*arguments, **options)
        assert (process.returncode, process.stderr) == (0, "")
        return calls


@pytest.fixture
def checkout(tmp_path):
    (path := tmp_path / "path with spaces").mkdir()
    return Checkout(path)


@pytest.mark.parametrize("name", [f"bin/python{VERSION}", "first/python3", "bin/python"])
def test_make_demo_uses_installed_interpreter_of_pinned_version(checkout, name):
    checkout.write_python(name)
    checkout.write_script("bin/uv", "exit 2")
    assert checkout.get_calls("demo") == DEMO_CALLS


def test_make_demo_skips_failing_shim(checkout):
    checkout.write_script(f"first/python{VERSION}", FAILING_SHIM)
    checkout.write_python(f"bin/python{VERSION}")
    assert checkout.get_calls("demo") == DEMO_CALLS


def test_make_demo_uses_uv_if_no_interpreter_can_create_venv(checkout):
    checkout.write_python(f"bin/python{VERSION}", has_ensurepip=False)
    checkout.write_script("bin/uv", MOCK_UV)
    checkout.write_python(f"downloads/python{VERSION}")
    assert checkout.get_calls("demo") == DEMO_CALLS


def test_make_demo_without_interpreter_or_uv_prints_one_message(checkout):
    checkout.write_script(f"first/python{VERSION}", FAILING_SHIM)
    checkout.write_script("first/uv", FAILING_SHIM)
    process, calls = checkout.run_make("demo")
    message, _make_status = process.stderr.splitlines()
    assert f"Install Python {VERSION}, or install uv" in message
    assert process.returncode and not calls


def test_make_demo_keeps_venv_if_uv_download_fails(checkout):
    checkout.write_python("bin/other", "3.13")
    checkout.get_calls("demo", "PYTHON=other")
    checkout.write_script("bin/uv", MOCK_UV)
    process, calls = checkout.run_make("demo")
    assert "download failed" in process.stderr and not calls
    assert (checkout.path / ".venv/installed").exists()


def test_make_demo_reuses_venv_and_passes_args(checkout):
    checkout.write_python(f"bin/python{VERSION}")
    checkout.get_calls("demo")
    assert checkout.get_calls("demo", "ARGS=--workdir=a") == [f"{DEMO_CALLS[1]} --workdir=a"]


@pytest.mark.parametrize("fault", ["other version", "missing interpreter", "failing pip"])
def test_make_demo_replaces_unusable_activated_venv(checkout, fault):
    checkout.write_python("bin/python")
    checkout.get_calls("demo")
    if fault == "other version":
        checkout.write_python(".venv/bin/python", "3.11")
    elif fault == "missing interpreter":
        (checkout.path / ".venv/bin/python").unlink()
    else:
        checkout.write_script(".venv/bin/pip", "exit 126")
    assert checkout.get_calls("demo", path_prefix=".venv/bin") == DEMO_CALLS


def test_make_test_installs_dev_extra_into_existing_venv(checkout):
    checkout.write_python(f"bin/python{VERSION}")
    checkout.get_calls("demo")
    install_call, test_call = checkout.get_calls("test")
    assert install_call == "pip install --editable .[dev]" and test_call.startswith("pytest")


def test_python_variable_overrides_pinned_version(checkout):
    checkout.write_python(f"bin/python{VERSION}")
    checkout.write_python("bin/other", "3.13")
    checkout.get_calls("demo")
    assert checkout.get_calls("demo", "PYTHON=other")[-1].startswith("python3.13 -m ocd.main")


@pytest.mark.parametrize("python", ["missing", "old", "python3"])
def test_unsupported_python_variable_is_rejected_and_keeps_venv(checkout, python):
    checkout.write_python(f"bin/python{VERSION}")
    checkout.write_python("bin/old", "3.9")
    checkout.get_calls("demo")
    process, calls = checkout.run_make("demo", f"PYTHON={python}")
    assert process.stderr.startswith(f"PYTHON={python} ") and not calls
    assert checkout.get_calls("demo") == DEMO_CALLS[1:]
