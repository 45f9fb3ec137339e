"""The protocol that `ocd score` saves, and its check for a split without objects."""

import json
import shutil

import numpy as np
import pytest
from layouts import MASK, make_builder, save_image, write_coco_subset
from PIL import Image
from support import make_image, make_tiny_config, write_run

import ocd
from ocd import UserError
from ocd.config import loading
from ocd.evaluation.segmentation import external_masks


def write_dataset(root, mask):
    for index in range(2):
        save_image(make_image(index, *mask.shape[::-1]), root / f"images/{index}.png")
        save_image(Image.fromarray(mask), root / f"masks/{index}.png")
    return root


def score_directory(masks, root):
    return external_masks.score_masks(masks, None, str(root), None, None, 8)


@pytest.mark.parametrize("mask", [0 * MASK, np.pad(0 * MASK, [(0, 0), (4, 4)], constant_values=1)])
def test_score_rejects_a_split_without_objects(tmp_path, mask):
    root = write_dataset(tmp_path, mask)
    with pytest.raises(UserError, match="has no object"):
        score_directory(root / "masks", root)


def test_evaluate_rejects_a_split_without_objects(tmp_path):
    root = write_dataset(tmp_path / "data", 0 * MASK)
    model = ocd.load(write_run(make_tiny_config(), tmp_path / "run"))
    with pytest.raises(UserError, match="has no object"):
        model.evaluate(data=root)


def test_split_without_objects_still_builds_for_training(tmp_path, records):
    write_coco_subset(tmp_path / "labels.json", tmp_path / "data", ["a.png", "b.png"], [])
    assert len(records(tmp_path, "val")) == 1 and make_builder(tmp_path, "val").has_masks


def test_score_accepts_a_split_with_one_object(tmp_path):
    root = write_dataset(tmp_path, 0 * MASK)
    save_image(Image.fromarray(MASK), root / "masks/1.png")
    assert score_directory(root / "masks", root).summarize_scores()["mbo_instance"] == 100


def test_protocol_has_no_absolute_path(tmp_path):
    root = write_dataset(tmp_path, MASK)
    assert tmp_path.name not in json.dumps(score_directory(root / "masks", root).protocol)


def test_protocol_differs_by_mask_directory_and_content(tmp_path):
    root = write_dataset(tmp_path / "data", MASK)
    first, second = (shutil.copytree(root / "masks", tmp_path / name / "masks") for name in "ab")
    protocols = [score_directory(masks, root).protocol for masks in (first, first, second)]
    save_image(Image.fromarray(MASK.T), first / "0.png")
    assert protocols[0] == protocols[1] != protocols[2]
    assert score_directory(first, root).protocol != protocols[0]


def test_protocol_does_not_depend_on_presets(tmp_path, monkeypatch):
    root = write_dataset(tmp_path, MASK)
    expected = score_directory(root / "masks", root).protocol
    retuned = loading.load_preset("photos")
    retuned[1].data.size = 4
    for module in (loading, external_masks):
        monkeypatch.setattr(module, "load_preset", lambda name: retuned, raising=False)
    assert score_directory(root / "masks", root).protocol == expected
