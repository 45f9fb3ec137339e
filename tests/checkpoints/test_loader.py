"""Opening a run whose files are unreadable, invalid or replaced."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import edit_json, make_tiny_config, write_run

import ocd
from ocd import UserError
from ocd.checkpoints.loader import ModelLoader
from ocd.inference.concepts import Concepts, read_concepts


@pytest.fixture
def run(pixel_run, tmp_path):
    return shutil.copytree(pixel_run, tmp_path / "run")


def replace_checkpoint(run):
    """Puts other weights at step 6, as deleting the run and training it again does."""
    shutil.rmtree(run / "checkpoints/6")
    (run / "checkpoints/3").rename(run / "checkpoints/6")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_model_refuses_the_denoiser_of_a_retrained_run(run, has_checksums):
    for path in run.glob("checkpoints/*/checksums.json") if not has_checksums else ():
        path.unlink()
    model = ocd.load(run)
    replace_checkpoint(run)
    with pytest.raises(UserError, match="replaced since it was loaded"):
        model._loader.loaded_method  # noqa: B018


def test_model_refuses_the_denoiser_of_a_replaced_export(run, tmp_path):
    ocd.load(run).export(tmp_path / "export")
    model = ocd.load(tmp_path / "export")
    shutil.rmtree(tmp_path / "export")
    ocd.load(write_run(make_tiny_config(), tmp_path / "other")).export(tmp_path / "export")
    with pytest.raises(UserError, match="replaced since it was loaded"):
        model._loader.loaded_method  # noqa: B018


def test_model_ignores_the_concepts_of_a_retrained_run(run):
    loader = ModelLoader(run)
    Concepts(np.array(6), np.zeros((1, 8)), np.zeros((1, 8)), np.zeros(1, int)).write_file(run)
    assert read_concepts(loader)
    replace_checkpoint(run)
    assert read_concepts(loader) is None


@pytest.mark.parametrize("error_number", [errno.EACCES, errno.EIO])
@pytest.mark.parametrize("name", ["checksums.json", "origin/metadata", "trainable/_METADATA"])
def test_unreadable_checkpoint_is_not_treated_as_damaged(run, monkeypatch, name, error_number):
    def open_file(path, *args, original=Path.open, **kwargs):
        if path == run / "checkpoints/6" / name:
            raise OSError(error_number, os.strerror(error_number), str(path))
        return original(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_file)
    for open_run in (lambda: ocd.train(make_tiny_config(), run), lambda: ocd.load(run)):
        with pytest.raises(UserError, match=f"{os.strerror(error_number)}.*{name}"):
            open_run()
    assert sorted(os.listdir(run / "checkpoints")) == ["0", "3", "6"]


def test_run_records_the_ocd_version(pixel_run):
    config = json.loads((pixel_run / "config.json").read_text())
    assert (config["ocd_version"], config["format_version"]) == (ocd.__version__, 1)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"backbone": {"name": "resnet"}}, "backbone.name is 'resnet'"),
        ({"denoiser": {"heads": 0}}, "denoiser.heads is 0"),
        ({"slots": {"count": None}}, "slots.count is None"),
        ({"slots": {"size": "large"}}, "size"),
        ({"slots": None}, ""),
    ],
)
def test_invalid_stored_config_is_a_user_error(run, changes, message):
    config = json.loads((run / "config.json").read_text())
    edit_json(run / "config.json", **{k: v and config[k] | v for k, v in changes.items()})
    with pytest.raises(UserError, match=f"config.json is damaged.*{message}"):
        ocd.load(run)
