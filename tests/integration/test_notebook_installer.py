"""notebooks/install.py, with mock distributions and a mock pip."""

import importlib
import importlib.metadata
import sys

import pytest

from notebooks import install


@pytest.fixture
def write_distribution(tmp_path, monkeypatch):
    """Replaces the installed distributions with those that the returned function writes."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        install, "distributions", lambda: importlib.metadata.distributions(path=[str(tmp_path)])
    )
    (tmp_path / "mock_namespace").mkdir()

    def write_distribution(name, version):
        module_name = name.replace("-", "_")
        (tmp_path / f"mock_namespace/{module_name}.py").touch()
        (metadata := tmp_path / f"{module_name}-{version}.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (metadata / "RECORD").write_text(f"mock_namespace/{module_name}.py,,\n")

    yield write_distribution
    for name in [name for name in sys.modules if name.startswith("mock_namespace")]:
        del sys.modules[name]


@pytest.fixture
def get_pip_error(tmp_path, monkeypatch):
    """On a mock GPU machine whose pip prints its arguments and constraints, and then fails."""
    scripts = {"python": 'echo "$*"; cat "${5#*=}" >&2; exit 1', "nvidia-smi": ""}
    for name, body in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    def get_error(*extras):
        with pytest.raises(RuntimeError, match="pip exited with status 1") as error:
            install.install_package("clone", extras)
        return str(error.value)

    return get_error


def test_installer_pins_only_imported_distributions_and_torch(write_distribution, get_pip_error):
    for name, version in {"imported": "1.0", "unimported": "2.0", "torch": "2.11+cu128"}.items():
        write_distribution(name, version)
    importlib.import_module("mock_namespace.imported")
    constraints = {line for line in get_pip_error().splitlines() if "==" in line}
    assert constraints == {"imported==1.0", "torch==2.11+cu128"}


@pytest.mark.parametrize(
    ("installed_names", "expected_extra"),
    [
        (["jax_cuda12_plugin", "nvidia-cudnn-cu12"], "cuda12"),
        (["jax-cuda13-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"], "cuda"),
        (["nvidia-cudnn-cu12"], "cuda12"),
        ([], "cuda"),
    ],
)
def test_installer_matches_installed_cuda_version(
    write_distribution, get_pip_error, installed_names, expected_extra
):
    for name in installed_names:
        write_distribution(name, "1.0")
    assert f" clone[pytorch,{expected_extra}]\n" in get_pip_error("pytorch")
