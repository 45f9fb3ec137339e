"""A stored config that names an import path loads only with `trust_code`."""

import json
import shutil
import sys

import pytest
from support import ROOT, make_image

import ocd
from ocd import UserError
from ocd.checkpoints.loader import ModelLoader
from ocd.cli import main
from ocd.training.resume import resolve_inherited_keys

MODULE = "untrusted_lab"
PATH = f"{MODULE}:component"
LOSSES = {"losses": {"extra": {"name": PATH}}}
STORED_RUNS = ROOT / "tests/stored_runs"


@pytest.fixture
def import_marker(tmp_path, monkeypatch):
    """The file that the importable module `MODULE` creates when it is imported."""
    marker = tmp_path / "imported"
    source = f"open({str(marker)!r}, 'w').close()\ndef component(outputs): return 0.0\n"
    (tmp_path / f"{MODULE}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield marker
    sys.modules.pop(MODULE, None)


def copy_model(name, target, changes):
    """Copies a stored run or export, and merges `changes` into the sections of its config."""
    path = shutil.copytree(STORED_RUNS / name, target) / "config.json"
    content = json.loads(path.read_text())
    config = content.get("config", content)
    config |= {section: config.get(section, {}) | values for section, values in changes.items()}
    path.write_text(json.dumps(content))
    return target


def run_segment(model, tmp_path, *flags):
    make_image(0).save(tmp_path / "photo.jpg")
    return main(["segment", str(model), f"{tmp_path}/photo.jpg", f"--out={tmp_path}/out", *flags])


@pytest.mark.parametrize("name", ["format_1/pixels", "export_1"])
@pytest.mark.parametrize("section", ["backbone", "slots", "denoiser", "data", "losses"])
def test_untrusted_model_imports_nothing(name, section, import_marker, tmp_path, capsys):
    changes = LOSSES if section == "losses" else {section: {"name": PATH}}
    assert run_segment(copy_model(name, tmp_path / "model", changes), tmp_path) == 1
    message = capsys.readouterr().err
    key = "losses.extra.name" if section == "losses" else f"{section}.name"
    assert all(text in message for text in (key, PATH, "--trust_code"))
    assert not import_marker.exists()


@pytest.mark.parametrize("name", ["format_1/pixels", "export_1"])
def test_trusted_model_loads(name, import_marker, tmp_path):
    model = ocd.load(copy_model(name, tmp_path / "model", LOSSES), trust_code=True)
    assert model.config.losses["extra"]["name"] == PATH


def test_trust_code_flag_reaches_the_loader(import_marker, tmp_path, capsys):
    run = copy_model("format_1/pixels", tmp_path / "run", LOSSES)
    assert run_segment(run, tmp_path, "--trust_code", "--step=1") == 1
    assert "Choose one of: 2." in capsys.readouterr().err


def test_trust_code_rejects_a_string():
    with pytest.raises(UserError, match="trust_code is 'false'"):
        ocd.load(STORED_RUNS / "export_1", trust_code="false")


def test_trusted_paths_do_not_cover_other_paths(import_marker, tmp_path):
    run = copy_model("format_1/pixels", tmp_path / "run", LOSSES | {"data": {"name": "other:load"}})
    with pytest.raises(UserError, match="other:load") as error:
        ModelLoader(run, trusted_paths=[PATH])
    assert PATH not in str(error.value)


@pytest.mark.parametrize("term", [{}, {"name": 3}, PATH, None])
def test_malformed_stored_loss_term_is_a_user_error(term, tmp_path):
    run = copy_model("format_1/pixels", tmp_path / "run", {"losses": {"extra": term}})
    with pytest.raises(UserError, match="config.json is damaged"):
        ocd.load(run)


@pytest.mark.parametrize(
    "command, preset, is_resumed",
    [
        ("train", "finetune", False),
        ("train", "finetune", True),
        ("prepare", "finetune", False),
        ("train", "demo", False),
    ],
)
def test_training_imports_no_stored_path(
    command, preset, is_resumed, import_marker, tmp_path, capsys
):
    run = copy_model("format_1/pixels", tmp_path / "stored", LOSSES)
    source = STORED_RUNS / "format_1/pixels" if is_resumed else run
    workdir = run if is_resumed else tmp_path / "new"
    flags = [f"--config={preset}", f"--config.init_from={source}", f"--workdir={workdir}"]
    assert main([command, *flags, "--config.data.name=synthetic", "--config.steps=0"]) == 1
    message = capsys.readouterr().err
    assert all(text in message for text in (str(run), PATH, "--trust_code"))
    assert not import_marker.exists()


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("is_given", [False, True])
def test_finetune_accepts_a_trusted_or_given_path(is_resumed, is_given, tmp_path):
    run = copy_model("format_1/pixels", tmp_path / "stored", LOSSES)
    config = ocd.preset("finetune", {"init_from": run} | (LOSSES if is_given else {}))
    config = resolve_inherited_keys(config, run if is_resumed else None, trust_code=not is_given)
    assert config.losses["extra"]["name"] == PATH


@pytest.mark.parametrize("is_given", [False, True])
def test_init_from_accepts_a_trusted_or_given_path(is_given, tmp_path, monkeypatch):
    def stop_training(starting_point):
        raise UserError(f"opened {starting_point.source_model.config.losses['extra']['name']}")

    monkeypatch.setattr("ocd.training.trainer.load_pretrained", stop_training)
    run = copy_model("format_1/pixels", tmp_path / "stored", LOSSES)
    config = ocd.preset("demo", {"init_from": run} | (LOSSES if is_given else {}))
    with pytest.raises(UserError, match=f"^opened {PATH}"):
        ocd.train(config, tmp_path / "new", trust_code=not is_given)
