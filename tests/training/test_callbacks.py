import shutil
import sys

import numpy as np
import pytest
from support import load_trainable_params, make_tiny_config, read_metrics

import ocd
from ocd import UserError


def test_callback_exception_is_raised_after_checkpoint(pixel_run, tmp_path):
    records = []

    def record_metrics(step, metrics):
        records.append({"step": step, **metrics})
        if step == 2:
            raise ZeroDivisionError

    config = make_tiny_config()
    config.eval_every = 0
    with pytest.raises(ZeroDivisionError) as raised:
        ocd.train(config, tmp_path, callbacks=[record_metrics])
    assert raised.traceback[-1].name == "record_metrics" and ocd.load(tmp_path).step == 2
    ocd.train(config, tmp_path, callbacks=[record_metrics])
    assert records == read_metrics(tmp_path) and records[-1]["step"] == 6
    np.testing.assert_equal(load_trainable_params(tmp_path), load_trainable_params(pixel_run))


@pytest.mark.parametrize("callbacks", [print, ["print"]])
def test_train_rejects_invalid_callbacks(tmp_path, callbacks):
    with pytest.raises(UserError, match="callbacks is .* list of functions"):
        ocd.train(make_tiny_config(), tmp_path, callbacks=callbacks)


def test_train_rejects_missing_wandb_before_writing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    config = make_tiny_config()
    config.wandb_project = "slots"
    with pytest.raises(UserError, match="pip install wandb"):
        ocd.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_wandb_run_continues_without_local_paths(pixel_run, tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    run_directory = shutil.copytree(pixel_run, tmp_path / "run")
    config = make_tiny_config()
    config.update(wandb_project="slots", eval_every=0, base=str(tmp_path / "alice/base"))
    for config.steps in (7, 8):
        ocd.train(config, run_directory)
        wandb.teardown()
    paths = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in paths}) == 1  # the name is the run's id
    content = b"".join(path.read_bytes() for path in paths)
    for record in read_metrics(run_directory)[-2:]:
        assert repr(record["loss"]).encode() in content
    assert b"./base" in content and b"alice" not in content
    assert str(tmp_path).encode() not in content
