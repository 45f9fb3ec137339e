import shutil

import numpy as np
import pytest
from support import load_trainable_params, make_image, make_tiny_config, read_metrics

import ocd
from ocd import UserError
from ocd.cli import main


def test_finetune_starts_from_source_masks_and_lowers_loss(feature_run, photos, tmp_path):
    source = shutil.copytree(feature_run, tmp_path / "source")
    command = ["train", "--config=finetune", f"--workdir={tmp_path}/run"]
    keys = [
        f"init_from={source}",
        f"data.dir={photos}",
        "slots.count=4",
        "optimizer.decay_steps=60",
    ]
    keys += ["optimizer.rate_scale=4", "data.held_out=0.5"]  # the source is almost untrained
    command += [f"--config.{key}" for key in keys]
    assert main([*command, "--config.steps=0"]) == 0
    source_model, model = ocd.load(source), ocd.load(tmp_path / "run")
    assert (model.config.slots.size, model.config.slots.count) == (8, 4)
    np.testing.assert_array_equal(
        model.encode(make_image(0)).masks, source_model.encode(make_image(0), slots=4).masks
    )

    shutil.rmtree(source)
    assert main([*command, "--config.steps=60"]) == 0
    first_record, *_, last_record = read_metrics(tmp_path / "run")
    assert last_record["step"] == 60 and last_record["val/error"] < 0.99 * first_record["val/error"]


def test_init_from_requires_matching_shapes(pixel_run, tmp_path):
    config = make_tiny_config()
    config.update(init_from=str(pixel_run), steps=0, seed=5, eval_every=0)
    ocd.train(config, tmp_path / "same")
    np.testing.assert_equal(
        load_trainable_params(tmp_path / "same"), load_trainable_params(pixel_run)
    )
    config.denoiser.depth = 2
    with pytest.raises(UserError, match="denoiser/block_1.* it has nothing"):
        ocd.train(config, tmp_path / "deeper")
