"""How an export finds a local base again, and which pretrained files are hashed."""

import json
import shutil

import pytest
from support import UNET, VAE, make_coda_config, write_run

import ocd.pytorch
from ocd import UserError
from ocd.checkpoints.loader import ModelLoader
from ocd.export.writer import write_export
from ocd.weights import hub, vit

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture(scope="module")
def run(tiny_base, tiny_dinov2, coco, tmp_path_factory):
    return write_run(make_coda_config(tiny_base, tiny_dinov2, coco), tmp_path_factory.mktemp("run"))


@pytest.fixture
def base(tiny_base, tmp_path, monkeypatch):
    """A copy of the run's base, outside the home directory."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return shutil.copytree(tiny_base, tmp_path / "local_base")


@pytest.fixture
def exported(run, base, tmp_path):
    write_export(ModelLoader(run, base=base), tmp_path / "export", merged_unet=False)
    return tmp_path / "export"


@pytest.fixture
def hashed_files(monkeypatch):
    """The name of each pretrained file that is hashed from now on."""
    filenames = []

    def compute_digest(directory, names, original=hub._compute_digest):
        filenames.extend(names)
        return original(directory, names)

    monkeypatch.setattr(hub, "_compute_digest", compute_digest)
    return filenames


def test_export_finds_its_local_base_on_the_exporting_machine(exported, base):
    text = (exported / "config.json").read_text()
    assert json.loads(text)["config"]["base"] == "./local_base"
    assert str(base) not in text
    assert {"vae", "denoiser"} <= ModelLoader(exported).loaded_method.frozen.keys()
    assert ocd.pytorch.load(exported).vae is not None


def test_export_finds_a_base_that_was_given_through_a_symbolic_link(run, base, tmp_path):
    (tmp_path / "link").symlink_to(base / "vae")
    write_export(ModelLoader(run, base=tmp_path / "link/.."), tmp_path / "out", merged_unet=False)
    description = json.loads((tmp_path / "out/config.json").read_text())
    assert description["config"]["base"] == "./local_base"
    assert "vae" in ModelLoader(tmp_path / "out").loaded_method.frozen


def test_export_of_an_export_finds_the_local_base(exported, tmp_path):
    write_export(ModelLoader(exported), tmp_path / "second", merged_unet=True)
    assert (tmp_path / "second/config.json").read_text() == (exported / "config.json").read_text()
    assert ocd.pytorch.load(tmp_path / "second").vae is not None


def test_recorded_base_is_verified(exported, base):
    with (base / VAE).open("ab") as file:
        file.write(b" ")
    with pytest.raises(UserError, match=f"weights in {base} are not those"):
        ocd.pytorch.load(exported)


def test_recorded_base_does_not_replace_an_explicit_base(exported):
    with pytest.raises(UserError, match=r"'\./missing' is not a directory"):
        ocd.pytorch.load(exported, base="./missing")


def test_export_needs_base_on_another_machine(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("OCD_CACHE", str(tmp_path / "other_cache"))
    with pytest.raises(UserError, match=r"'\./local_base' is not a directory.*base="):
        ocd.pytorch.load(exported)


def test_export_does_not_need_the_unet_weights(run, base, tmp_path):
    (base / UNET).unlink()
    write_export(ModelLoader(run, base=base), tmp_path / "export", merged_unet=False)
    assert (tmp_path / "export/unet/config.json").is_file()


def test_loader_hashes_and_reads_the_backbone_once(run, hashed_files, monkeypatch):
    read_paths = []

    def read_params(path, network, original=vit.read_params):
        read_paths.append(path)
        return original(path, network)

    monkeypatch.setattr(vit, "read_params", read_params)
    loader = ModelLoader(run)
    assert "backbone" in loader.encoder_params.frozen
    assert "backbone" in loader.loaded_method.frozen
    assert hashed_files.count("model.safetensors") == 1
    assert len(read_paths) == 1
