import json
import subprocess
import sys

import jax
import jaxlib
import numpy as np
import pytest
from environments import find_uv, get_user_environment
from support import ROOT

from benchmarks.hlo import count_kernel_bytes, count_shape_bytes


def test_count_shape_bytes_sums_a_tuple():
    assert count_shape_bytes("(bf16[2,3]{1,0}, pred[], /*index=2*/u8[5]{0})") == 12 + 1 + 5


def test_count_kernel_bytes_multiplies_a_loop_by_its_trip_count():
    def count_bytes(trip_count):
        function = jax.jit(
            lambda x: jax.lax.fori_loop(0, trip_count, lambda _, y: jax.numpy.sin(y), x)
        )
        program = function.lower(np.ones(10_000, np.float32)).compile().as_text()
        return count_kernel_bytes(program)["other"]

    # Each iteration reads and writes the array.
    assert count_bytes(15) - count_bytes(5) == pytest.approx(10 * 2 * 40_000, rel=0.01)


@pytest.fixture(scope="module")
def cuda_environment(tmp_path_factory):
    """JAX's CUDA plugin, outside the tests' own environment."""
    directory = tmp_path_factory.mktemp("cuda")
    options = ["--quiet", f"--python={sys.executable}", f"--target={directory}"]
    requirement = f"jax-cuda13-plugin[with-cuda]=={jaxlib.__version__}"
    subprocess.run([find_uv(), "pip", "install", *options, requirement], check=True)
    return get_user_environment() | {"PYTHONPATH": str(directory)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "device", "max_tflop", "memory_gib"),
    [("coda_coco", "h100", 3.5, 79), ("codit_clevrtex", "l4", 1.9, 22)],
)
def test_default_step_compiles_within_the_gpus_memory(
    cuda_environment, preset, device, max_tflop, memory_gib
):
    command = [sys.executable, "-m", "benchmarks.compile_only", preset, f"--device={device}"]
    output = subprocess.check_output([*command, "--json"], cwd=ROOT, env=cuda_environment)
    print(report := json.loads(output))
    assert 0.9 * max_tflop < report["tflop_per_image"] <= max_tflop and not report["remat"]
    assert 5 < report["peak_gib"] < 0.75 * memory_gib and report["compilations"] <= 3
    assert 3 < report["other_kernel_gb_per_image"] < 8
