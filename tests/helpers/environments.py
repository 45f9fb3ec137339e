"""Scratch virtual environments for the slow installation tests."""

import os
import shutil
import subprocess
import sysconfig

import pytest


def find_uv():
    uv = shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")
    return uv or pytest.skip("needs uv, from the dev extra or on PATH")


def find_python(version):
    command = [find_uv(), "python", "find", "--no-project", "--system", version]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        pytest.skip(f"needs python{version} on PATH, or `uv python install {version}`")
    return process.stdout.strip()


def create_venv(directory, python_version, requirements):
    """Returns the bin directory of a new environment that has `requirements` installed."""
    uv_options = ["--quiet", f"--python={find_python(python_version)}"]
    subprocess.run([find_uv(), "venv", "--no-project", *uv_options, directory], check=True)
    command = [find_uv(), "pip", "install", "--quiet", f"--python={directory}", *requirements]
    subprocess.run(command, check=True)
    return directory / "bin"


def get_user_environment():
    """Returns `os.environ` without the test suite's import path and JAX settings."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("JAX_", "PYTHONPATH"))
    }
