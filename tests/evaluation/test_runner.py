"""The resolution, memory, seeds and protocol of `ocd evaluate`, with a mock predict function."""

import json
import shutil

import numpy as np
import pytest
from layouts import save_image
from PIL import Image
from support import make_coda_demo_config, make_photos_config, sample_normal, write_run

import ocd
from ocd import UserError
from ocd.evaluation import sharded_model

IMAGE_SIZE = 40  # the cache stores 27 px for training


@pytest.fixture
def batches(monkeypatch):
    """The images of each call of the predict function."""
    calls = []

    def predict_batch(batch, indices):
        calls.append(batch["image"])
        return {
            "attention": np.full((len(indices), 2, 4, 4), 0.5),
            "slots": sample_normal(len(indices), 2, 4),
        }

    monkeypatch.setattr(
        sharded_model, "make_predict", lambda *_: lambda params, seed: predict_batch
    )
    return calls


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(make_coda_demo_config(), tmp_path_factory.mktemp("runner") / "run")


@pytest.fixture(scope="module")
def model(run):
    return ocd.load(run)


def test_evaluate_reads_a_directory_at_the_requested_resolution(model, batches, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    save_image(Image.fromarray(noise), tmp_path / "images/a.png")
    save_image(Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), 1), tmp_path / "masks/a.png")
    model.evaluate(data=tmp_path, resolution=IMAGE_SIZE)
    np.testing.assert_array_equal(batches[0][0], noise)


@pytest.mark.parametrize("batch_size", [2000, None])
def test_batch_size_is_limited_to_the_image_count(model, batches, batch_size):
    assert model.evaluate(images=4, batch_size=batch_size)["images"] == 4
    assert [len(batch) for batch in batches] == [4]


def test_batch_size_shrinks_at_a_high_resolution(model, batches):
    model.evaluate(images=5, resolution=1024, slots=32)
    assert [len(batch) for batch in batches] == [4, 4]  # one image for each device


def test_evaluate_refuses_masks_that_cannot_fit_before_any_work(model, batches, empty_cache):
    with pytest.raises(UserError, match="slots=256 at resolution=1024 needs too much memory"):
        model.evaluate(resolution=1024, slots=256, images=1)
    assert not empty_cache.exists()


def test_evaluate_refuses_baselines_that_cannot_fit(tiny_dinov2, coco, batches, tmp_path):
    config = make_photos_config(tiny_dinov2, coco)
    config.backbone.size = 112  # 146 x 146 patches at 1024 px
    with pytest.raises(UserError, match="GiB for one image.*--no-baselines"):
        ocd.load(write_run(config, tmp_path)).evaluate(resolution=1024)


@pytest.mark.parametrize(
    "start, slots, expected_calls", [("learned", 3, 1), ("learned", 4, 3), ("gaussian", 3, 3)]
)
def test_seeds_repeat_only_random_masks(batches, tmp_path, start, slots, expected_calls):
    config = make_coda_demo_config()
    config.slots.start = start
    ocd.load(write_run(config, tmp_path)).evaluate(seeds=3, slots=slots)
    assert len(batches) == expected_calls


def test_protocol_has_no_absolute_path(model, batches, coco, tmp_path, tmp_path_factory):
    model.evaluate(data=coco, out=tmp_path)
    text = next(tmp_path.glob("*.json")).read_text()
    assert tmp_path_factory.getbasetemp().name not in text
    assert json.loads(text)["protocol"]["model"] == "run"


def test_retrained_run_gets_its_own_result_file(batches, tmp_path):
    for depth in (1, 2):  # the encoder's weights are the same
        config = make_coda_demo_config()
        config.denoiser.depth = depth
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        model = ocd.load(write_run(config, tmp_path / "run"))
        model.evaluate(out=tmp_path / "results")
        model.evaluate(out=tmp_path / "results")
    assert len(list(tmp_path.glob("results/*.json"))) == 2


def test_evaluate_rejects_a_sample_without_objects(model, batches, tmp_path):
    (sampled_index,) = np.random.default_rng(0).permutation(2)[:1]
    for index in range(2):
        mask = np.eye(16, dtype=np.uint8) * int(index != sampled_index)
        save_image(Image.new("RGB", (16, 16), index), tmp_path / f"images/{index}.png")
        save_image(Image.fromarray(mask), tmp_path / f"masks/{index}.png")
    assert model.evaluate(data=tmp_path)["images"] == 2
    with pytest.raises(UserError, match="None of the 1 scored images has an object"):
        model.evaluate(data=tmp_path, images=1)
