import subprocess
import sys

import pytest
from environments import get_user_environment

import ocd

COMPARE_WITH_THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np, ocd

model = ocd.load(sys.argv[1])
image = np.random.default_rng(0).integers(0, 256, (360, 640, 3), np.uint8)
for resolution in (448, 490):  # 490 uses blocked attention, in a shape that Eigen gets wrong
    encode = lambda _: model.encode(image, resolution=resolution).attention
    expected = encode(None)
    for actual in ThreadPoolExecutor(2).map(encode, range(4)):
        np.testing.assert_array_equal(actual, expected)
"""
COMPARE_WITH_DEVICES = """
import sys
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from ocd.checkpoints.loader import ModelLoader
from ocd.runtime.sharding import jit_data_parallel, make_mesh

loader = ModelLoader(sys.argv[1])
encode = loader.encoder.compute_frozen_features
frozen = jax.device_get(loader.encoder_params.frozen)
image = np.random.default_rng(0).integers(0, 256, (1, 490, 871, 3), np.uint8)
expected = jax.jit(encode)(frozen, image).repeat(2, axis=0)
actual = jit_data_parallel(encode, make_mesh(), runs_alone=True)(frozen, image.repeat(2, axis=0))
np.testing.assert_allclose(actual, expected, atol=0.05)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [COMPARE_WITH_THREADS, COMPARE_WITH_DEVICES], ids=["threads", "devices"]
)
def test_concurrent_programs_encode_a_wide_image_as_one_does(photos, tmp_path, script):
    overrides = {"data.dir": str(photos), "steps": 0, "eval_every": 0}
    ocd.train(ocd.preset("photos", overrides), tmp_path)
    environment = get_user_environment() | {"PJRT_NPROC": "2"}  # as many threads as programs
    subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, check=True)
