"""A run that read only a directory's images, which also holds videos."""

import pytest
from support import make_tiny_config, write_photos
from video_files import make_frames, write_video

import ocd
from ocd.data.training_split import find_training_split
from ocd.training.inputs import find_builders


@pytest.mark.slow
def test_run_that_ignored_videos_resumes_on_its_images(tmp_path):
    config = make_tiny_config()
    config.data.update(name="auto", dir=str(write_photos(tmp_path / "photos", 4)))
    config.update(steps=1, eval_every=0)
    ocd.train(config, tmp_path / "run")
    stored = find_builders(config)["train"]
    for index in range(6):
        write_video(tmp_path / f"photos/{index:02}.mov", make_frames(1))

    config.steps = 2
    ocd.train(config, tmp_path / "run")
    model = ocd.load(tmp_path / "run")
    images = model._loader.training_images
    assert model.step == 2 and len(images.hashes) == len(stored.files)
    assert find_training_split(images.fingerprint, config.data).files == stored.files
