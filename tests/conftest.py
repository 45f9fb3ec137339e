import logging
import os
import re
import socket
import tempfile
import uuid
from collections import Counter

os.environ["JAX_PLATFORMS"] = os.environ.get("OCD_TEST_PLATFORM", "cpu")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")  # no test contacts W&B
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

# One compilation cache per session, deleted at exit. xdist workers and subprocesses inherit it.
if "PYTEST_XDIST_WORKER" not in os.environ:
    COMPILATION_CACHE = tempfile.TemporaryDirectory(prefix="ocd-tests-", ignore_cleanup_errors=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = COMPILATION_CACHE.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"

# gs:// paths use only the emulator that the `bucket` fixture starts, with anonymous credentials.
# The oracles download without ocd's hub client, which bounds this timeout.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"

with socket.create_server(("127.0.0.1", 0)) as unused_socket:
    BUCKET_PORT = unused_socket.getsockname()[1]
os.environ["STORAGE_EMULATOR_HOST"] = f"http://127.0.0.1:{BUCKET_PORT}"
os.environ["FSSPEC_GS_TOKEN"] = os.environ["FSSPEC_GCS_TOKEN"] = "anon"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"

import hypothesis
import pytest
from layouts import make_builder
from safetensors.numpy import load_file
from support import (
    SHARED,
    make_photos_config,
    make_tiny_config,
    write_base,
    write_coco,
    write_photos,
)

import ocd
from ocd.data.builder import build_dataset
from ocd.storage import to_path

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Disables XLA's optimizations in the quick tests, whose run time is mostly compilation."""
    if config.option.markexpr == "not slow":
        flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=0"]
        os.environ["XLA_FLAGS"] = " ".join(flags).strip()


def pytest_terminal_summary(terminalreporter):
    """Prints the number of skips for each reason. `-ra` groups them only by source line."""
    reports = terminalreporter.stats.get("skipped", [])
    reason_counts = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in reports)
    if reason_counts:
        terminalreporter.section("skips by reason")
    for reason, count in reason_counts.most_common():
        terminalreporter.line(f"{count} skipped: {reason}")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    os.environ["OCD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OCD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def records(tmp_path):
    """A function that builds a dataset from `make_builder`'s arguments, and lists its records."""

    def read_records(*args, **options):
        return list(build_dataset(make_builder(*args, **options), tmp_path / "cache").records)

    return read_records


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ocd"), "propagate", True)  # the CLI disables it
    caplog.set_level(logging.INFO, "ocd")
    return caplog


@pytest.fixture(scope="session")
def bucket_server():
    from gcp_storage_emulator import server as emulator

    # gcsfs puts a bare LF before the closing boundary. The emulator's MIME parser would remove a
    # file's final CR along with it, which corrupts one binary file in 256.
    def read_request_body(handler, read_raw_data=emulator._read_raw_data):
        body = read_raw_data(handler)
        return body and re.sub(rb"\n(--[0-9a-f]{32}--)\Z", rb"\r\n\1", body)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulator, "_read_raw_data", read_request_body)
        server = emulator.create_server(
            "127.0.0.1", BUCKET_PORT, in_memory=True, default_bucket="tests"
        )
        server.start()
        yield
        server.stop()


@pytest.fixture
def bucket(bucket_server, tmp_path, monkeypatch):
    """An empty directory in a bucket."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "local"))
    return to_path(f"gs://tests/{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """A small random DINOv2, written by transformers."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=70)
    model = Dinov2Model(config)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    directory = tmp_path_factory.mktemp("dinov2")
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2}
    unet = sizes | {"cross_attention_dim": 12, "attention_head_dim": 2}
    unet["down_block_types"] = ("CrossAttnDownBlock2D", "DownBlock2D")
    unet["up_block_types"] = ("UpBlock2D", "CrossAttnUpBlock2D")
    vae = sizes | {"down_block_types": 2 * ("DownEncoderBlock2D",), "scaling_factor": 0.5}
    vae["up_block_types"] = 2 * ("UpDecoderBlock2D",)
    text = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 5}
    text |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 2}  # wrong, as in SD 1.5
    return write_base(tmp_path_factory.mktemp("base"), unet, text, vae, noise=0.05)


@pytest.fixture(scope="session")
def reference(shared):
    return load_file(shared / "reference" / "coda" / "step.safetensors")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 12)


@pytest.fixture(scope="session")
def coco(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"))


@pytest.fixture(scope="session")
def pixel_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pixel_run")
    ocd.train(make_tiny_config(), directory)
    return directory


@pytest.fixture(scope="session")
def feature_run(tmp_path_factory, tiny_dinov2, coco):
    directory = tmp_path_factory.mktemp("feature_run")
    ocd.train(make_photos_config(tiny_dinov2, coco), directory)
    return directory
