"""The dependencies and extras in pyproject.toml."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from environments import find_uv
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
METRICS_MODULES = {"torch_fidelity": ["torch-fidelity"]}  # the dev extra does not install it


def get_declared_names(*extras):
    requirements = list(PROJECT["dependencies"])
    for extra in extras:
        requirements += PROJECT["optional-dependencies"][extra]
    return {canonicalize_name(Requirement(requirement).name) for requirement in requirements}


def find_imported_modules():
    """Returns the top-level third-party modules that ocd imports anywhere."""
    names = set()
    for path in (ROOT / "ocd").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.split(".")[0] for name in names} - sys.stdlib_module_names - {"ocd"}


def test_every_imported_module_is_declared():
    declared_names = get_declared_names("pytorch", "metrics", "wandb")
    providers = packages_distributions() | METRICS_MODULES
    undeclared_modules = {
        module
        for module in find_imported_modules()
        if declared_names.isdisjoint(map(canonicalize_name, providers.get(module, [])))
    }
    assert not undeclared_modules


@pytest.mark.slow
@pytest.mark.parametrize("python_version", ["3.13", "3.14"])
@pytest.mark.parametrize("extra", ["metrics", "pytorch"])
def test_cuda_extra_and_pytorch_resolve_to_one_cudnn(extra, python_version):
    command = [find_uv(), "pip", "compile", "--quiet", "pyproject.toml", "--extra=cuda"]
    command += [f"--extra={extra}", f"--python-version={python_version}"]
    command += ["--python-platform=x86_64-manylinux_2_28"]
    resolution = subprocess.check_output(command, cwd=ROOT, text=True)
    names = re.findall(r"^([\w-]+)==", resolution, re.MULTILINE)
    assert [name for name in names if name.startswith("nvidia-cudnn-cu")] == ["nvidia-cudnn-cu13"]
    assert {"torch", "jax-cuda13-plugin"} < set(names)
