"""A cached trace is reused only if nothing that determines it has changed."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import ocd
from ocd.cli import main
from ocd.method.encoder import Encoder
from ocd.models.backbones.vit import ViT
from ocd.runtime import trace_cache
from ocd.runtime.trace_cache import compute_shapes, jit_cached, use_trace_cache

VALUES = np.arange(3, dtype=np.float32)


def run_program(directory, scale=2, values=VALUES, power=2):
    """Computes `scale * values**power`, as a new process would. Returns whether it was traced."""
    calls = []

    def compute_scaled_power(arrays, power):
        calls.append(power)
        return {"result": scale * arrays["values"] ** power}

    with use_trace_cache(directory):
        program = jit_cached(compute_scaled_power, scale, static_argnames="power")
    result = program({"values": values}, power=power)["result"]
    np.testing.assert_array_equal(result, scale * values**power, strict=True)
    return bool(calls)


def test_program_is_traced_once(tmp_path):
    assert [run_program(tmp_path) for _ in range(3)] == [True, False, False]


@pytest.mark.parametrize(
    "change",
    [{"scale": 3}, {"power": 3}, {"values": VALUES[:2]}, {"values": VALUES.astype(np.int32)}],
    ids=["cache_key", "static_argument", "shape", "dtype"],
)
def test_program_is_traced_again_for_other_inputs(tmp_path, change):
    run_program(tmp_path)
    assert run_program(tmp_path, **change)


def test_program_is_traced_again_for_other_jax_settings(tmp_path):
    run_program(tmp_path)
    with jax.default_matmul_precision("bfloat16"):
        assert run_program(tmp_path)


def test_program_is_traced_again_for_another_library_version(tmp_path, monkeypatch):
    run_program(tmp_path)
    monkeypatch.setattr("flax.__version__", "0.0.1")
    assert run_program(tmp_path)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A file of a package that replaces ocd as the hashed source."""
    monkeypatch.setattr(trace_cache, "__file__", str(tmp_path / "ocd/runtime/trace_cache.py"))
    path = tmp_path / "ocd/models/layers.py"
    path.parent.mkdir(parents=True)
    path.write_text("EPSILON = 1e-5")
    os.utime(path, (1, 1))
    return path


@pytest.mark.parametrize(
    ("text", "modification_time"),
    [("EPSILON = 1e-6", 1), ("EPSILON = 1e-5", 2)],
    ids=["edited", "reverted"],
)
def test_program_is_traced_again_after_the_source_changes(
    tmp_path, source, text, modification_time
):
    run_program(tmp_path / "cache")
    source.write_text(text)
    os.utime(source, (modification_time, modification_time))
    assert run_program(tmp_path / "cache")


def test_editor_lock_file_in_the_source_is_ignored(tmp_path, source):
    run_program(tmp_path / "cache")
    source.with_name(".#layers.py").symlink_to("missing")
    assert not run_program(tmp_path / "cache")


def test_concurrent_first_calls_share_one_program(tmp_path, monkeypatch):
    programs = []

    def record_program(function):
        time.sleep(0.2)  # so that the other threads start meanwhile
        programs.append(jax.jit(function))
        return programs[-1]

    monkeypatch.setattr(trace_cache, "jit", record_program)
    with use_trace_cache(tmp_path):
        program = jit_cached(lambda values, power: values**power, "power", static_argnames="power")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: program(VALUES, power=2), range(4)))
    np.testing.assert_array_equal(results, 4 * [VALUES**2])
    assert len(programs) == 1


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped_bit"])
def test_damaged_entry_is_replaced(tmp_path, damage):
    run_program(tmp_path)
    (entry,) = tmp_path.iterdir()
    content = entry.read_bytes()
    flipped = content[:200] + bytes([content[200] ^ 1]) + content[201:]
    entry.write_bytes({"empty": b"", "truncated": content[:-1], "flipped_bit": flipped}[damage])
    assert [run_program(tmp_path) for _ in range(2)] == [True, False]


def test_program_runs_if_the_cache_is_not_writable(tmp_path):
    (tmp_path / "file").touch()
    assert run_program(tmp_path / "file/cache")


def test_cached_shapes_match_eval_shape(tmp_path):
    def init_params():
        return {"block": {"a/b": jnp.zeros((2, 3), jnp.bfloat16)}, "step": jnp.zeros((), jnp.int32)}

    with use_trace_cache(tmp_path):
        compute_shapes(init_params, "network")
        assert compute_shapes(pytest.fail, "network") == jax.eval_shape(init_params)
        assert compute_shapes(dict, "other network") == {}


def test_second_segment_command_traces_nothing_and_matches_the_library(
    feature_run, photos, tmp_path, empty_cache, monkeypatch
):
    path = ocd.find_images(photos)[0]
    expected = ocd.load(feature_run).encode(path).labels
    assert not (empty_cache / "traced").exists()
    assert main(["segment", str(feature_run), str(path), f"--out={tmp_path}/first"]) == 0
    for owner, name in [(ViT, "init"), (Encoder, "init"), (Encoder, "compute_slots")]:
        monkeypatch.setattr(owner, name, None)
    assert main(["segment", str(feature_run), str(path), f"--out={tmp_path}/second"]) == 0
    (mask_path,) = tmp_path.glob("second/masks/*.png")
    np.testing.assert_array_equal(Image.open(mask_path), expected)
    assert gc.isenabled()


def test_command_with_trust_code_caches_no_trace(pixel_run, photos, tmp_path, empty_cache):
    path = ocd.find_images(photos)[0]
    assert (
        main(["segment", str(pixel_run), str(path), f"--out={tmp_path}/out", "--trust_code"]) == 0
    )
    assert not (empty_cache / "traced").exists()
