"""The hub client, against a mock hub and a refusing proxy on the loopback."""

import hashlib
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from support import make_image

from ocd import UserError
from ocd.cli import main
from ocd.storage import is_transient_error
from ocd.weights import base_files, hub
from ocd.weights.model_files import ENCODER, UNET, ModelFiles, read_description

FLOAT32, FP16 = base_files.WEIGHTS
UNET_CONFIGS = {"unet/config.json": b"{}", base_files.SCHEDULER: b"{}"}
STANDALONE_VAE = {"config.json": b"{}", FLOAT32: b"vae"}


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # by "repository/filename"
        self.statuses = {}  # of the files whose requests fail
        self.truncated = set()
        self.requests = []
        self.commit = "a" * 40
        self.is_mirror = False  # a mirror sends no error codes

    def upload_files(self, repository, files):
        self.files |= {f"{repository}/{name}": content for name, content in files.items()}

    def stop_server(self):
        self.shutdown()
        self.server_close()


class MockHubHandler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_error(403)

    def do_HEAD(self):
        repository, _, rest = self.path.lstrip("/").partition("/resolve/")
        self.server.requests.append(name := f"{repository}/{rest.partition('/')[2]}")
        content = self.server.files.get(name, b"")
        status = self.server.statuses.get(name, 200 if content else 404)
        headers = {"Content-Length": len(content) if status == 200 else 0}
        if status == 200:
            etag = hashlib.sha1(content).hexdigest()
            headers |= {"X-Repo-Commit": self.server.commit, "ETag": etag}
        elif status == 404 and not self.server.is_mirror:
            headers |= {"X-Repo-Commit": self.server.commit, "X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()
        return content[:-1] if name in self.server.truncated else content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def sleeps(monkeypatch):
    """The hub library's waits between retries, which are recorded and skipped."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def server(tmp_path, monkeypatch, sleeps):
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    set_endpoint(monkeypatch, server.url)
    yield server
    server.stop_server()
    huggingface_hub.close_session()


def set_endpoint(monkeypatch, url):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    huggingface_hub.close_session()


def locate_unet(pinned=None):
    return hub.locate_files("some/base", base_files.UNET_FILES, "--base", pinned)


def locate_vae():
    return hub.locate_files("some/vae", base_files.VAE_FILES, "--base")


def run_segment(tmp_path, capsys):
    """Runs the README's command on the mock hub, and returns the lines of its failure."""
    make_image(0).save(tmp_path / "photo.jpg")
    arguments = ["segment", "hf://some/coda/coco", f"{tmp_path}/photo.jpg", f"--out={tmp_path}/out"]
    assert main(arguments) == 1
    return capsys.readouterr().err.splitlines()


def test_segment_reports_a_refusing_proxy_in_one_message(server, tmp_path, monkeypatch, capsys):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", server.url)
    set_endpoint(monkeypatch, server.url.replace("http:", "https:"))
    (message,) = run_segment(tmp_path, capsys)
    assert "ProxyError: 403" in message and "give its local path" in message


def test_segment_reports_a_truncated_download_in_one_message(server, tmp_path, capsys):
    server.upload_files("some/coda", {"coco/config.yaml": b"encoder: {}"})
    server.truncated.add("some/coda/coco/config.yaml")
    (message,) = run_segment(tmp_path, capsys)
    assert "without sending complete message body" in message


def test_segment_reports_an_unavailable_hub_in_one_message(server, tmp_path, capsys):
    server.statuses["some/coda/coco/config.json"] = 503
    (message,) = run_segment(tmp_path, capsys)
    assert "HTTP 503" in message


def test_segment_reports_no_network_without_retrying(server, tmp_path, capsys, sleeps):
    server.stop_server()
    (message,) = run_segment(tmp_path, capsys)
    assert "ConnectError" in message and not sleeps


@pytest.mark.parametrize("is_fp16_cached", [False, True])
@pytest.mark.parametrize("status", [403, 429, 503])
def test_locate_distinguishes_a_failed_request_from_an_absent_file(server, status, is_fp16_cached):
    server.upload_files("some/base", UNET_CONFIGS | {UNET: b"float32", f"unet/{FP16}": b"fp16"})
    if is_fp16_cached:
        huggingface_hub.hf_hub_download("some/base", f"unet/{FP16}")
    server.statuses[f"some/base/{UNET}"] = status
    with pytest.raises(UserError, match=f"HTTP {status}") as failure:
        locate_unet()
    # A launcher restarts the job after a transient error.
    assert is_transient_error(failure.value) == (status != 403)
    server.statuses.clear()
    assert locate_unet()[1].weights == UNET


def test_locate_refuses_a_cached_fp16_variant_when_the_hub_is_unreachable(server):
    server.upload_files("some/base", UNET_CONFIGS | {UNET: b"float32", f"unet/{FP16}": b"fp16"})
    for name in (*UNET_CONFIGS, f"unet/{FP16}"):
        huggingface_hub.hf_hub_download("some/base", name)
    server.stop_server()
    with pytest.raises(UserError, match="ConnectError"):
        locate_unet()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_locate_uses_the_fp16_variant_if_it_is_the_only_one(server, log, is_mirror):
    server.is_mirror = is_mirror
    server.upload_files("some/base", UNET_CONFIGS | {f"unet/{FP16}": b"fp16"})
    directory, origin = locate_unet()
    assert (directory / origin.weights).read_bytes() == b"fp16"
    assert f"Using unet/{FP16}" in log.text


def test_locate_uses_pinned_files_without_a_request(server):
    server.upload_files("some/base", UNET_CONFIGS | {f"unet/{FP16}": b"fp16"})
    directory, origin = locate_unet()
    assert origin.revision == server.commit
    server.upload_files("some/base", {UNET: b"float32"})
    server.commit = "b" * 40
    server.requests.clear()
    assert locate_unet(origin) == (directory, origin) and not server.requests
    assert locate_unet()[1].weights == UNET


@pytest.mark.parametrize("is_mirror", [False, True])
def test_locate_finds_a_cached_standalone_vae_offline_without_retrying(server, sleeps, is_mirror):
    server.is_mirror = is_mirror
    server.upload_files("some/vae", STANDALONE_VAE)
    expected = locate_vae()
    server.stop_server()
    assert locate_vae() == expected and not sleeps


def test_locate_makes_no_request_in_offline_mode(server, monkeypatch):
    server.upload_files("some/vae", STANDALONE_VAE)
    expected = locate_vae()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    server.requests.clear()
    assert locate_vae() == expected and not server.requests
    with pytest.raises(UserError, match="no unet/config.json there or in the cache"):
        locate_unet()


def test_model_files_finds_a_model_that_was_absent_earlier(server):
    assert ModelFiles("hf://some/coda/coco").find_file("config.yaml") is None
    server.upload_files("some/coda", {"coco/config.yaml": b"new"})
    assert ModelFiles("hf://some/coda/coco").get_file("config.yaml").read_bytes() == b"new"


def test_read_description_works_offline_from_a_cache_that_another_tool_filled(server):
    server.upload_files("some/coda", {"coco/config.yaml": b"{}"})
    huggingface_hub.hf_hub_download("some/coda", "coco/config.yaml")
    server.stop_server()
    assert read_description(ModelFiles("hf://some/coda/coco")) is None


@pytest.mark.slow
def test_segment_fetches_no_stable_diffusion_and_then_works_offline(shared, tmp_path, request):
    dinov2, checkpoint = "facebook/dinov2-small", shared / "reference/coda/checkpoint"
    backbone = {
        name: Path(huggingface_hub.hf_hub_download(dinov2, name)).read_bytes()
        for name in ("config.json", "model.safetensors")
    }
    server = MockHub()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    request.addfinalizer(server.stop_server)
    server.upload_files(dinov2, backbone)
    names = ("config.yaml", ENCODER, UNET)
    server.upload_files("some/coda", {f"coco/{n}": (checkpoint / n).read_bytes() for n in names})
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": f"{tmp_path}/hub"}
    make_image(0).save(tmp_path / "photo.jpg")

    def segment_to_directory(output_directory):
        command = [sys.executable, "-c", "import sys, ocd.cli; sys.exit(ocd.cli.main())", "segment"]
        command += ["hf://some/coda/coco", "photo.jpg", f"--out={output_directory}"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        return (tmp_path / output_directory / "masks/photo.png").read_bytes()

    expected = segment_to_directory("online")
    server.stop_server()
    assert {name for name in server.requests if name.endswith("safetensors")} == {
        f"some/coda/coco/{ENCODER}",
        f"{dinov2}/model.safetensors",
    }
    assert segment_to_directory("offline") == expected


def test_download_accepts_a_timeout_of_decades(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    server.upload_files("some/model", {"config.json": b"{}"})
    found = hub.find_files("some/model", [hub.File("config.json")], "--base")
    assert (found.directory / "config.json").read_bytes() == b"{}"
