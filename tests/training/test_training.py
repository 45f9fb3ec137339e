import json
import re
import shutil

import jax
import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import load_file, save_file
from support import (
    make_image,
    make_photos_config,
    make_tiny_config,
    read_metrics,
    remove_timing,
    write_photos,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ocd
from ocd import UserError


@pytest.fixture
def run(pixel_run, tmp_path):
    return shutil.copytree(pixel_run, tmp_path / "run")


def test_train_writes_config_metrics_events_and_report(pixel_run):
    assert json.loads((pixel_run / "config.json").read_text())["format_version"] == 1
    records = read_metrics(pixel_run)
    assert [record["step"] for record in records] == [0, 2, 3, 4, 6]
    assert [record["step"] for record in records if "val/fg_ari" in record] == [0, 3, 6]
    events = EventAccumulator(str(pixel_run)).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(
        [record["loss"] for record in records]
    )
    report = (pixel_run / "report.html").read_text()
    assert "Step 6 of 6" in report and report.count("data:image/jpeg") == 24
    assert not re.search(r"https?:|<script|http-equiv", re.sub(r"base64,[^\"]*", "", report))


def test_train_resumes_killed_run_exactly(pixel_run, run):
    (run / "checkpoints/6").rename(run / "checkpoints/6.orbax-checkpoint-tmp")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert ocd.load(run).step == 3
    ocd.train(make_tiny_config(), run)
    assert remove_timing(read_metrics(run)) == remove_timing(read_metrics(pixel_run))
    np.testing.assert_equal(
        *(
            jax.device_get(ocd.load(directory)._loader.loaded_method.trainable)
            for directory in (run, pixel_run)
        )
    )


def test_resume_with_more_steps_keeps_decay_schedule(run):
    config = make_tiny_config()
    config.update(steps=100, eval_every=0)
    with pytest.raises(UserError, match="decays its learning rate by step 6"):
        ocd.train(config, run)
    config.steps = 7
    ocd.train(config, run)
    model = ocd.load(run)
    assert (model.step, model.config.optimizer.decay_steps) == (7, 6)


def test_cached_run_resumes_without_cache(feature_run, tiny_dinov2, coco, tmp_path):
    run = shutil.copytree(feature_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/6")
    config = make_photos_config(tiny_dinov2, shutil.copytree(coco, tmp_path / "moved"))
    config.cache_limit_gb = 0.0
    ocd.train(config, run)
    losses = [
        [record["loss"] for record in read_metrics(directory)] for directory in (run, feature_run)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_resume_rejects_changed_config_and_lists_differences(run):
    config = make_tiny_config()
    config.slots.count = 4
    with pytest.raises(UserError, match="slots.count: 3 -> 4"):
        ocd.train(config, run)


def test_resume_rejects_different_training_images(feature_run, tiny_dinov2, photos):
    with pytest.raises(UserError, match="trained on other images"):
        ocd.train(make_photos_config(tiny_dinov2, photos), feature_run)


def test_train_never_overwrites_existing_directory(run, tmp_path):
    with FileLock(run / ".lock"), pytest.raises(UserError, match="Another trainer"):
        ocd.train(make_tiny_config(), run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="lost its checkpoints"):
        ocd.train(make_tiny_config(), run)
    with pytest.raises(UserError, match="holds files, but no run"):
        ocd.train(make_tiny_config(), tmp_path)


def test_load_accepts_moved_backbone_only_if_unchanged(feature_run, tiny_dinov2, tmp_path):
    moved = shutil.copytree(tiny_dinov2, tmp_path / "moved")
    assert ocd.load(feature_run, backbone=moved).config.backbone.source == str(moved)
    tensors = load_file(moved / "model.safetensors")
    tensors["layernorm.bias"] += 1
    save_file(tensors, moved / "model.safetensors")
    with pytest.raises(UserError, match="not those that this run was trained with"):
        ocd.load(feature_run, backbone=moved)


def test_train_on_image_directory_escapes_file_names_in_report(tiny_dinov2, tmp_path):
    root = write_photos(tmp_path / "my photos", 0)
    for index in range(3):
        make_image(index).save(root / f"<img src=x> é{index}.JPG")
    (root / "._a.jpg").write_bytes(b"\0")
    config = make_photos_config(tiny_dinov2, root)
    config.update(steps=1, latent="pixels", latent_channels=0)
    config.denoiser.patch = 14
    ocd.train(config, tmp_path / "run")
    report = (tmp_path / "run/report.html").read_text()
    assert "&lt;img src=x&gt; é" in report and "<img src=x>" not in report
    with pytest.raises(UserError, match="no ground-truth masks"):
        ocd.load(tmp_path / "run").evaluate()


def test_load_rejects_newer_format_version(run):
    config = json.loads((run / "config.json").read_text()) | {"format_version": 2}
    (run / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="newer ocd"):
        ocd.load(run)
