import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from support import make_image, make_photos_config, write_run
from transformers import Dinov2Model

import ocd
from ocd.cli import main
from ocd.inference.detection import select_objects
from ocd.inference.objectness import ImageFeatures

BOXES = [(2, 3, 4, 5), (12, 9, 5, 4)]


def make_labels():
    labels = np.zeros((16, 20), int)
    for x, y, width, height in BOXES:
        labels[y : y + height, x : x + width] = 1
    return labels


def make_masks(labels):
    return np.eye(labels.max() + 1, dtype=np.float32)[:, labels]


def select_from_labels(partitions, is_centered=True):
    vectors = np.float32([[1, 0], [0, 1]])[make_labels()]
    features = ImageFeatures(vectors, 3 * vectors, is_centered)
    return select_objects(features, map(make_masks, partitions), (16, 20))


@pytest.mark.parametrize("is_centered", [False, True])
def test_objects_in_one_slot_are_separate_and_the_background_scores_low(is_centered):
    objects = select_from_labels([make_labels()] * 3, is_centered)
    confident = [detected for detected in objects if detected.score > 0.5]
    assert sorted(detected.box for detected in confident) == BOXES
    assert objects[2].box == (0, 0, 20, 16) and objects[2].score < 0.05 and len(objects) == 3
    for detected in confident:
        assert detected.box_mask.all() and detected.embedding.tolist() == [0, 1]


def test_object_that_one_partition_splits_scores_lower_and_its_parts_lowest():
    split = make_labels()
    split[3:8, 2:4] = 2
    first, second, *parts = select_from_labels([make_labels(), make_labels(), split])
    assert (first.box, second.box) == (BOXES[1], BOXES[0])
    assert first.score > second.score > parts[0].score


@pytest.fixture(scope="module", params=["pixel_run", "feature_run", "authors"])
def model(request):
    if request.param == "authors":
        return ocd.load(request.getfixturevalue("shared") / "reference/coda/checkpoint")
    return ocd.load(request.getfixturevalue(request.param))


def test_detect_returns_distinct_objects_by_decreasing_score(model):
    objects = model.detect(make_image(0, 131, 97))
    scores = [detected.score for detected in objects]
    assert len(objects) > 1 and scores == sorted(scores, reverse=True)
    assert 0 <= scores[-1] < scores[0] <= 1
    for detected in objects:
        assert detected.mask.shape == (97, 131)
        rle = coco_mask.encode(np.asfortranarray(detected.mask))
        assert tuple(coco_mask.toBbox(rle)) == detected.box
        assert np.linalg.norm(detected.embedding) == pytest.approx(1, abs=1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size", [(1, 1), (40, 40)])
def test_detect_and_track_are_finite_on_a_blank_image(pixel_run, size):
    model, image = ocd.load(pixel_run), Image.new("RGB", size)
    assert all(np.isfinite(detected.score) for detected in model.detect(image))
    first, second = model.track([image, image])
    assert np.isfinite(second.scores).all() and set(second.track_ids) <= set(first.track_ids)


def test_descriptors_are_the_final_tokens_where_the_features_are_keys(tiny_dinov2, coco, tmp_path):
    config = make_photos_config(tiny_dinov2, coco, "")
    config.data.size = 70  # the size of the position table, so that it is not resized
    config.denoiser.patch = 1
    model = ocd.load(write_run(config, tmp_path))
    pixels = np.asarray(make_image(0, 70, 70))
    features, _ = model.scene_encoder.encode_partitions(pixels, model.resolve_masking(), 0, [2])
    normalized = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    inputs = torch.tensor(normalized, dtype=torch.float32).permute(2, 0, 1)[None]
    expected = Dinov2Model.from_pretrained(tiny_dinov2)(inputs).last_hidden_state[0, 1:].detach()
    np.testing.assert_allclose(features.descriptors.reshape(25, -1), expected, atol=1e-4)


def test_search_accepts_an_export_of_the_run_that_detected(pixel_run, tmp_path, capsys):
    for index in range(2):
        make_image(index).save(tmp_path / f"{index}.png")
    ocd.load(pixel_run).export(tmp_path / "export")
    assert main(["detect", str(pixel_run), f"{tmp_path}/0.png", f"--out={tmp_path}/found"]) == 0
    detected = ocd.load(pixel_run).detect(tmp_path / "1.png")[0]
    y, x = np.argwhere(detected.mask)[0]
    arguments = [f"{tmp_path}/found", f"{tmp_path}/1.png", f"--at={x},{y}", "--json"]
    assert main(["search", *arguments, f"--model={tmp_path}/export"]) == 0
    assert json.loads(capsys.readouterr().out)["results"]


def test_detect_writes_no_collection_if_no_image_is_readable(pixel_run, tmp_path):
    (tmp_path / "a.png").write_text("not an image")
    assert main(["detect", str(pixel_run), f"{tmp_path}/a.png", f"--out={tmp_path}/found"]) == 1
    assert not (tmp_path / "found/annotations.json").exists()


def test_region_that_spans_the_width_scores_low():
    labels = np.zeros((16, 20), int)
    labels[:4], labels[8:12, 8:12] = 1, 2  # a sky, and an object
    vectors = np.eye(3, dtype=np.float32)[labels]
    objects = select_objects(ImageFeatures(vectors, vectors, True), [make_masks(labels)], (16, 20))
    assert [detected.box for detected in objects if detected.score > 0.5] == [(8, 8, 4, 4)]
