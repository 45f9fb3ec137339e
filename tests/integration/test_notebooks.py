"""The notebooks. The slow tests install the checkout's last commit, not its working tree."""

import nbformat
import pytest
from environments import create_venv, get_user_environment
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from support import ROOT, write_photos

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SHORT_RUN_SETTINGS = {"steps": 4, "batch_size": 4, "eval_every": 0, "concepts.images": 8}

# Versions from pip-freeze.gpu.txt in googlecolab/backend-info, in August and December 2026.
COLAB_VERSIONS = {
    "accelerate": ("1.14.0", "1.16.0"),
    "decorator": ("4.4.2", "4.4.2"),
    "diffusers": ("0.39.0", "0.43.0"),
    "flax": ("0.11.2", "0.11.2"),
    "google-auth": ("2.49.0", "2.63.1"),
    "huggingface-hub": ("1.27.0", "1.33.0"),
    "ipykernel": ("6.17.1", "6.17.1"),
    "ipython": ("7.34.0", "7.34.0"),
    "jax": ("0.7.2", "0.11.1"),
    "jupyter-client": ("7.4.9", "7.4.9"),
    "matplotlib": ("3.10.0", "3.10.0"),
    "numpy": ("2.1.3", "2.4.6"),
    "orbax-checkpoint": ("0.12.4", "0.12.13"),
    "pandas": ("2.2.3", "2.2.3"),
    "peft": ("0.20.0", "0.22.0"),
    "pillow": ("11.3.0", "13.0.0"),
    "pip": ("24.1.2", "26.3.1"),  # the second is one minor release newer than in Colab
    "protobuf": ("5.29.6", "6.33.6"),
    "psutil": ("5.9.5", "5.9.5"),
    "pyarrow": ("18.1.0", "23.0.1"),
    "pyyaml": ("6.0.3", "6.0.5"),
    "requests": ("2.32.4", "2.34.2"),
    "scipy": ("1.16.3", "1.16.3"),
    "setuptools": ("75.2.0", "84.2.1"),
    "tensorflow": ("2.20.0", "2.22.0"),
    "torch": ("2.11.0", "2.14.1"),
    "torchvision": ("0.26.0", "0.29.1"),
    "transformers": ("5.15.0", "5.24.1"),
}
COLAB_RUNTIMES = ["2026-08", "2026-12"]
# The libraries that google.colab imports at start-up, and yaml as a margin.
STARTUP_IMPORTS = "import numpy, pandas, matplotlib.pyplot, PIL.Image, requests, google.auth, yaml"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_stored_without_outputs(path):
    nbformat.validate(notebook := nbformat.read(path, 4))
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.parametrize("runtime", COLAB_RUNTIMES)
def test_notebook_installs_and_runs_in_colab_kernel(
    runtime, path, shared, tiny_base, tiny_dinov2, tmp_path
):
    index = COLAB_RUNTIMES.index(runtime)
    requirements = [f"{name}=={versions[index]}" for name, versions in COLAB_VERSIONS.items()]
    bin_directory = create_venv(tmp_path / "venv", "3.13", requirements)
    kernel_manager = AsyncKernelManager()
    kernel_manager.kernel_spec.argv[0] = str(bin_directory / "python")

    write_photos(tmp_path / "photos", 5)
    coda_settings = {
        "base": str(tiny_base),
        "backbone.source": str(tiny_dinov2),
        "backbone.size": 28,
    }
    coda_settings |= {"data.size": 16, "slots.size": 8, "slots.hidden": 8, "contrastive.start": 0}
    parameters = {
        "SOURCE": str(ROOT),
        "MODEL": str(shared / "reference/coda/checkpoint"),
        "SETTINGS": SHORT_RUN_SETTINGS | (coda_settings if "coda" in path.stem else {}),
    }
    notebook = nbformat.read(path, 4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    notebook.cells.insert(0, nbformat.v4.new_code_cell(STARTUP_IMPORTS))
    notebook.cells.append(nbformat.v4.new_code_cell("print(numpy.__version__, ocd.__file__)"))

    client = NotebookClient(notebook, km=kernel_manager, timeout=3600)
    client.execute(cwd=tmp_path, env=get_user_environment(), cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert outputs[-1].text.startswith(f"{COLAB_VERSIONS['numpy'][index]} {tmp_path}/venv/")
