"""The library leaves process-wide state unchanged, and the command line sets it."""

import io
import json
import logging
import subprocess
import sys
import threading

import pytest
from environments import get_user_environment
from PIL import Image
from support import ROOT

from ocd.checkpoints.orbax_logging import filter_orbax_logs
from ocd.data.decoding import open_image
from ocd.data.images import read_image
from ocd.data.pixel_limit import raise_pixel_limit
from ocd.errors import UserError

RECORD_STATES = """
import contextlib, json, logging, sys
import absl.logging, jax
from PIL import Image

symbols = set()
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and symbols.add(args[1]))

def print_state():
    print(json.dumps({
        "cache_directory": jax.config.jax_compilation_cache_dir,
        "cache_threshold": jax.config.jax_persistent_cache_min_compile_time_secs,
        "pixel_limit": Image.MAX_IMAGE_PIXELS,
        "absl_filters": len(logging.getLogger("absl").filters),
        "uses_mallopt": "mallopt" in symbols,
    }))

print_state()
import ocd
from ocd.data.images import read_image

ocd.load(sys.argv[1] + "/pixels")
read_image(ocd.find_images(sys.argv[1])[0])
with contextlib.suppress(ocd.UserError):  # raised after the start-up, and before any compilation
    ocd.train(ocd.preset("demo", {"slots.count": 1}), "run")
print_state()

from ocd.cli import main

main(["train", "--config=demo", "--config.slots.count=1"])
print_state()
"""


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    directory = tmp_path_factory.mktemp("process_state")
    environment = get_user_environment()
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT), "OCD_CACHE": str(directory)}
    command = [sys.executable, "-c", RECORD_STATES, ROOT / "tests/stored_runs/format_1"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=directory, env=environment)
    assert result.returncode == 0, result.stderr
    states = map(json.loads, result.stdout.splitlines())
    states_by_stage = dict(zip(["initial", "library", "command"], states, strict=True))
    return states_by_stage | {"stderr": result.stderr, "directory": directory}


def test_library_leaves_process_state_unchanged(recording):
    assert recording["library"] == recording["initial"]


def test_library_logs_no_orbax_warning(recording):
    assert "absl" not in recording["stderr"] and "Traceback" not in recording["stderr"]


def test_command_enables_the_compilation_cache(recording):
    assert recording["command"]["cache_directory"] == str(recording["directory"] / "compiled")


def test_open_image_accepts_200_megapixels(recwarn):
    file = io.BytesIO()
    Image.new("1", (16320, 12240)).save(file, "PNG", compress_level=1)
    with open_image(io.BytesIO(file.getvalue())) as image:
        assert image.size == (16320, 12240)
    assert not recwarn.list


def test_read_image_restores_the_pixel_limit_after_an_error(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(UserError):
        read_image(b"not an image")
    assert Image.MAX_IMAGE_PIXELS == 10


def test_raise_pixel_limit_lasts_until_the_last_overlapping_block_exits(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    first = raise_pixel_limit(100)
    first.__enter__()
    with raise_pixel_limit(100):
        first.__exit__(None, None, None)
        assert Image.MAX_IMAGE_PIXELS == 100
    assert Image.MAX_IMAGE_PIXELS == 10


def test_filter_orbax_logs_covers_a_writer_thread_that_fails_later(caplog):
    class _SignalingThread(threading.Thread):
        def run(self):
            threading.Event().wait(0.05)
            logging.getLogger("absl").error("_SignalingThread.run() raised an exception")

    thread = _SignalingThread()
    with pytest.raises(OSError), filter_orbax_logs():
        thread.start()
        raise OSError
    thread.join()
    assert not caplog.records


ATTEND_ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np
from ocd.models.attention.dot_product import compute_attention
from ocd.runtime.jit import jit
from ocd.runtime.startup import initialize_jax

initialize_jax()
tokens = np.ones((2, 4096, 320), np.float32)
jit(lambda x: compute_attention(x, x, x, heads=8))(tokens).block_until_ready()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_blocked_attention_on_one_core_reuses_its_memory():
    environment = get_user_environment()
    environment.pop("PJRT_NPROC", None)
    output = subprocess.check_output([sys.executable, "-c", ATTEND_ON_ONE_CORE], env=environment)
    assert int(output) / 1024 < 700  # MiB; a new buffer for each block would add 1,024
