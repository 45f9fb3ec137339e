"""The output of `ocd detect` as a dataset."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from layouts import make_builder
from mock_detection import RED, YELLOW, run_detect, write_image

from ocd.data.datasets import require_masks
from ocd.data.images import read_mask
from ocd.errors import UserError


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(8):
        write_nested_objects(Path(f"photos/{index}.png"))


def write_nested_objects(path):
    write_image(path, (RED, (5, 5, 30, 20)), (YELLOW, (15, 10, 8, 6)))


def get_fingerprint(root, **overrides):
    return make_builder(root, "train", **overrides).compute_fingerprints()[0]


@pytest.mark.parametrize("output_name", ["photos", "found", "photos/found"])
def test_detections_have_smaller_instance_on_top(monkeypatch, output_name):
    run_detect(monkeypatch, "photos", f"--out={output_name}", "--crops")
    require_masks(builder := make_builder(output_name, "all"))
    examples = [builder.make_example(item) for item in builder.list_items()]
    expected = np.zeros((40, 60))
    expected[5:25, 5:35], expected[10:16, 15:23] = 1, 2
    assert [example["name"] for example in examples] == [b"%d.png" % index for index in range(8)]
    assert np.array_equal(read_mask(examples[0]["instances"]), expected)


@pytest.mark.parametrize("output_name", ["photos", "found"])
@pytest.mark.parametrize("has_split_directories", [False, True])
def test_detections_keep_splits_of_plain_directory(monkeypatch, output_name, has_split_directories):
    for index in range(8) if has_split_directories else ():
        os.renames(f"photos/{index}.png", f"photos/{'val' if index < 3 else 'train'}/{index}.png")
    fingerprint, val_files = get_fingerprint("photos"), make_builder("photos", "val").files
    run_detect(monkeypatch, "photos", f"--out={output_name}")
    builder = make_builder(output_name, "val")
    assert get_fingerprint(output_name) == fingerprint
    assert builder.has_masks and builder.files == val_files


def test_detections_build_with_file_name_that_is_not_utf_8(monkeypatch, records):
    write_nested_objects(Path(os.fsdecode(b"photos/caf\xe9.png")))
    run_detect(monkeypatch, "photos", "--out=found")
    assert b"caf\xe9.png" in [record["name"] for record in records("found", "all")]


def test_detections_of_some_images_include_only_those(monkeypatch):
    run_detect(monkeypatch, "photos/1.png", "photos/2.png", "--out=found")
    assert [path.name for path in make_builder("found", "all").files] == ["1.png", "2.png"]


def test_detections_do_not_hide_added_images(monkeypatch):
    run_detect(monkeypatch, "photos", "--out=photos")
    write_nested_objects(Path("photos/added.png"))
    assert len(make_builder("photos", "all").files) == 9


def test_detections_do_not_hide_videos(monkeypatch):
    Path("photos/clip.mp4").touch()
    run_detect(monkeypatch, "photos", "--out=photos")
    assert "clip.mp4" in [path.name for path in make_builder("photos", "all").files]


def test_detections_do_not_replace_ground_truth_masks(monkeypatch):
    os.renames("photos", "data/images")
    shutil.copytree("data/images", "data/labels")
    run_detect(monkeypatch, "data", "--out=data")
    assert make_builder("data", "all").name == "folder"


@pytest.mark.parametrize("content", ["[1]", "{", '{"images": []}'])
def test_foreign_annotations_file_is_ignored(content):
    Path("photos/annotations.json").write_text(content)
    assert make_builder("photos", "all").name == "folder"


def test_detections_report_moved_images(monkeypatch):
    run_detect(monkeypatch, "photos", "--out=found")
    shutil.move("photos", "moved")
    with pytest.raises(UserError, match="8 of the 8 images .* are missing.*--masks"):
        make_builder("found", "all")


@pytest.mark.parametrize("name", ["auto", "folder"])
def test_annotation_file_as_masks_scores_listed_images_and_trains_on_all(monkeypatch, name):
    run_detect(monkeypatch, "photos/1.png", "photos/2.png", "--out=found")
    options = {"name": name, "masks": "found/annotations.json"}
    require_masks(builder := make_builder("photos", "all", **options))
    assert [path.name for path in builder.files] == ["1.png", "2.png"]
    assert get_fingerprint("photos", **options) == get_fingerprint("photos")
