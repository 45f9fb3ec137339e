"""Installs a clone of ocd into a running kernel, with no restart. Every notebook runs this file."""

import glob
import importlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from importlib.metadata import Distribution, distributions
from pathlib import Path


def get_installed_distributions() -> dict[str, Distribution]:
    """Maps each normalized name to its first distribution on `sys.path`."""
    installed: dict[str, Distribution] = {}
    for distribution in distributions():
        if name := distribution.metadata.get("Name"):
            installed.setdefault(re.sub(r"[-_.]+", "-", name).lower(), distribution)
    return installed


def get_constraints(installed: dict[str, Distribution]) -> list[str]:
    """Pins every distribution that the kernel has imported, and PyTorch.

    After an upgrade, an imported package would mix old modules with new ones. Files are compared,
    not package names, because many distributions share a namespace such as `google`. PyTorch
    stays because torchvision and the CUDA libraries match its version.
    """
    imported_files = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
    return [
        f"{name}=={distribution.version}"
        for name, distribution in installed.items()
        if name == "torch"
        or any(str(file.locate()) in imported_files for file in distribution.files or [])
    ]


def select_cuda_extra(installed_names: Collection[str]) -> str:
    """Matches JAX's installed plugin, or else the installed cuDNN, which PyTorch uses too."""
    for pattern in ("jax-cuda{}-plugin", "nvidia-cudnn-cu{}"):
        for cuda_version, extra in ((13, "cuda"), (12, "cuda12")):
            if pattern.format(cuda_version) in installed_names:
                return extra
    return "cuda"


def install_package(clone_directory: str, extras: Sequence[str] = ()) -> None:
    """Installs `clone_directory` with `extras`, and with the extra for this machine's accelerator.

    Raises:
        RuntimeError: If pip fails. The message includes pip's output.
    """
    installed = get_installed_distributions()
    if shutil.which("nvidia-smi"):
        extras = [*extras, select_cuda_extra(installed)]
    elif glob.glob("/dev/accel*") or glob.glob("/dev/vfio/[0-9]*"):
        extras = [*extras, "tpu"]
    requirements = [f"{clone_directory}[{','.join(extras)}]" if extras else clone_directory]
    if "pytorch" in extras:
        # diffusers imports these if installed, so they must accept the new huggingface-hub.
        requirements += [name for name in ("peft", "transformers") if name in installed]

    with tempfile.TemporaryDirectory() as directory:
        constraints_path = Path(directory, "constraints.txt")
        constraints_path.write_text("\n".join(get_constraints(installed)))
        pip_options = ["--quiet", f"--constraint={constraints_path}"]
        # Colab does not show a subprocess's own output.
        process = subprocess.run(
            [sys.executable, "-m", "pip", "install", *pip_options, *requirements],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    if process.returncode:
        raise RuntimeError(
            f"pip exited with status {process.returncode}:\n{process.stdout}\n"
            "The constraints hold PyTorch and every imported package at its installed version. If "
            "one conflicts, restart the kernel and run this notebook before any other import. If "
            "it still conflicts, upgrade that package with %pip, and restart the kernel again."
        )
    importlib.invalidate_caches()
