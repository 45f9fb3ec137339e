import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from mock_detection import (
    BLUE,
    GREEN,
    RED,
    YELLOW,
    MockModel,
    read_annotations,
    run_detect,
    write_image,
)
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from support import make_image, make_tiny_config, write_run

from ocd.outputs import object_table
from ocd.runtime import distributed

FOUND = Path("found")
# Prints the resident size after each image. A process's peak would be that of the compilation.
PRINT_RESIDENT_BYTES = """
import os, sys, psutil, ocd
from ocd.cli import main

def detect(*arguments, detect=ocd.Model.detect, **options):
    objects = detect(*arguments, **options)
    os.write(1, b"%d " % psutil.Process().memory_info().rss)
    return objects

ocd.Model.detect = detect
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a_shapes = (RED, (5, 5, 30, 20)), (YELLOW, (10, 10, 8, 6)), (BLUE, (45, 25, 10, 12))
    write_image(Path("photos/a.png"), *a_shapes, ((0, 0, 90), (30, 20, 5, 5)))
    write_image(Path("photos/empty.png"))
    write_image(Path("photos/sub/b.png"), (BLUE, (10, 10, 30, 25)))


@pytest.fixture
def detect(monkeypatch):
    def run_command(*flags, inputs=("photos",), model=None):
        return run_detect(monkeypatch, *inputs, "--out=found", *flags, model=model)

    return run_command


def list_crops():
    return sorted(p.relative_to(FOUND).as_posix() for p in FOUND.glob("crops/**/*.png"))


def list_file_names():
    return [image["file_name"] for image in read_annotations(FOUND)["images"]]


def test_detect_writes_masks_that_pycocotools_reads(detect):
    assert detect() == 0
    coco = COCO("found/annotations.json")
    assert list_file_names() == ["a.png", "empty.png", "sub/b.png"]
    assert [category["name"] for category in coco.cats.values()] == ["object"]
    assert list(coco.anns) == [1, 2, 3, 4]
    for annotation, channel in zip(coco.anns.values(), [0, 1, 2, 2], strict=True):
        image = Image.open(Path("photos", coco.imgs[annotation["image_id"]]["file_name"]))
        expected = np.asarray(image)[..., channel] > 200
        assert np.array_equal(coco.annToMask(annotation), expected)
        assert (annotation["area"], annotation["iscrowd"]) == (expected.sum(), 0)
    assert (coco.anns[2]["bbox"], coco.anns[2]["score"]) == ([10, 10, 8, 6], 0.6)


def test_detect_table_matches_annotations_across_row_groups(detect, monkeypatch):
    monkeypatch.setattr(object_table, "ROW_GROUP_SIZE", 3)
    detect()
    file = pq.ParquetFile("found/objects.parquet")
    rows = file.read().to_pylist()
    assert file.num_row_groups == 2
    for row, annotation in zip(rows, read_annotations(FOUND)["annotations"], strict=True):
        for key in ("id", "image_id", "bbox", "area", "score", "segmentation"):
            assert row[key] == annotation[key]
    assert (rows[3]["file_name"], rows[3]["embedding"]) == ("sub/b.png", [0, 0, 1])
    assert Image.open(io.BytesIO(rows[3]["thumbnail"])).size == (30, 25)


def test_detect_without_objects_writes_valid_files(detect):
    assert detect("--min_score=1") == 0
    assert len(COCO("found/annotations.json").imgs) == 3
    assert pq.read_table("found/objects.parquet").num_rows == 0


def test_detect_min_score_is_inclusive(detect):
    detect("--min_score=0.6")
    assert [a["score"] for a in read_annotations(FOUND)["annotations"]] == [0.9, 0.6]


@pytest.mark.parametrize("score", ["50", "-1", "nan"])
def test_detect_rejects_invalid_min_score(detect, capsys, score):
    assert detect(f"--min_score={score}") == 1
    assert "--min_score" in capsys.readouterr().err


def test_detect_overlay_has_confident_objects_or_the_best(detect):
    detect()
    overlay_a, overlay_b = (Image.open(f"found/overlays/{name}.jpg") for name in ("a", "sub/b"))
    assert np.abs(np.subtract(overlay_a.getpixel((26, 19)), RED)).max() > 50
    assert np.abs(np.subtract(overlay_a.getpixel((50, 32)), BLUE)).max() < 20
    assert np.abs(np.subtract(overlay_b.getpixel((25, 28)), BLUE)).max() > 30


def test_detect_crop_hides_pixels_outside_mask(detect):
    detect("--crops")
    crop = Image.open("found/crops/a/0.png")
    assert (crop.size, crop.getpixel((0, 0))) == ((30, 20), (*RED, 255))
    assert crop.getpixel((29, 19)) == (0, 0, 0, 0)
    assert pq.read_table("found/objects.parquet")["crop"].to_pylist() == list_crops()


def test_detect_removes_stale_crops(detect):
    assert detect("--crops") == detect("--crops") == detect("--crops", "--min_score=0.7") == 0
    assert list_crops() == ["crops/a/0.png"]
    assert detect() == 0 and not list_crops()


def test_detect_keeps_edited_stale_crop(detect, capsys):
    detect("--crops")
    Path("found/crops/a/1.png").write_bytes(b"edited")
    assert detect() == 0 and list_crops() == ["crops/a/1.png"]
    assert "a/1.png is of an earlier run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["annotations.json", "objects.parquet", "overlays/sub/b.jpg", "crops/sub/b/0.png"]
)
def test_detect_refuses_edited_output_before_any_work(detect, name):
    detect("--crops")
    (FOUND / name).write_bytes(b"edited")
    assert detect("--crops", model=(model := MockModel())) == 1
    assert not model.calls and (FOUND / name).read_bytes() == b"edited"
    assert detect("--crops", "--overwrite") == 0 and (FOUND / name).read_bytes() != b"edited"


def test_detect_accepts_added_images(detect):
    detect()
    write_image(Path("photos/c.png"), (GREEN, (1, 1, 9, 9)))
    assert detect() == 0 and "c.png" in list_file_names()


@pytest.mark.parametrize("removed_name", ["annotations.json", "objects.parquet"])
def test_detect_refuses_to_replace_objects_of_other_images(detect, capsys, removed_name):
    detect()
    (FOUND / removed_name).unlink()
    assert detect(inputs=["photos/a.png", "photos/empty.png"]) == 1
    assert "such as sub/b.png" in capsys.readouterr().err


def test_detect_continues_after_unreadable_image(detect, capsys):
    Path("photos/bad.jpg").write_bytes(b"not an image")
    assert detect() == 1 and "bad.jpg" in capsys.readouterr().err
    assert list_file_names() == ["a.png", "empty.png", "sub/b.png"]
    Path("photos/bad.jpg").unlink()
    assert detect() == 0


def test_detect_failure_keeps_previous_collection(detect):
    detect()
    expected = read_annotations(FOUND)
    model = MockModel()
    model.detect = lambda image, **options: 1 / 0
    with pytest.raises(ZeroDivisionError):
        detect(model=model)
    assert read_annotations(FOUND) == expected and not list(FOUND.glob(".*.tmp"))


def test_detect_names_images_of_several_inputs_uniquely(detect):
    write_image(Path("other/a.png"))
    detect(inputs=["photos/a.png", "other"])
    assert list_file_names() == ["photos/a.png", "other/a.png"]
    assert read_annotations(FOUND)["info"]["image_directory"] == ".."


def test_detect_uses_upright_coordinates(detect):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a clockwise rotation makes it upright
    detect(inputs=[write_image(Path("rotated.png"), (RED, (0, 0, 10, 4)), exif=exif)])
    (image,), (annotation,) = map(read_annotations(FOUND).get, ["images", "annotations"])
    assert (image["width"], image["height"], annotation["bbox"]) == (40, 60, [36, 0, 4, 10])


def test_detect_accepts_file_name_that_is_not_utf_8(detect):
    path = write_image(Path(os.fsdecode(b"latin/caf\xe9.png")), (RED, (0, 0, 10, 4)))
    assert detect("--crops", inputs=["latin"]) == detect("--crops", inputs=["latin"]) == 0
    assert list_file_names() == [path.name]
    assert pq.read_table("found/objects.parquet")["file_name"].to_pylist() == [r"caf\xe9.png"]


def test_detect_records_no_absolute_path(detect, tmp_path):
    Path("backbone").mkdir()
    detect("--crops", f"--backbone={tmp_path}/backbone", inputs=[tmp_path / "photos"])
    record = json.loads(pq.read_schema("found/objects.parquet").metadata[b"ocd"])["model"]
    assert record["backbone"] == "./../backbone"
    for path in filter(Path.is_file, FOUND.rglob("*")):
        assert tmp_path.name.encode() not in path.read_bytes(), path


def test_detect_refuses_several_processes(detect, monkeypatch, capsys):
    monkeypatch.setattr(distributed, "get_process_count", lambda: 2)
    assert detect() == 1 and not FOUND.exists()
    assert "runs in one process, not in 2" in capsys.readouterr().err


@pytest.mark.slow
def test_detect_memory_is_flat_from_300_to_3000_images():
    config = make_tiny_config()
    config.slots.update(size=512, out_size=512, init="random")  # so that a leak of rows is large
    run = write_run(config, Path("run").absolute())
    Path("many").mkdir()
    for index in range(3000):
        make_image(index, 32, 24).save(f"many/{index}.jpg")
    command = [sys.executable, "-c", PRINT_RESIDENT_BYTES, "detect", run, "many", "--out=found"]
    resident_mib = np.array(subprocess.check_output(command).split(), float) / 2**20
    early_peak, peak = resident_mib[200:300].max(), resident_mib[200:].max()
    print(f"Peak MiB: {early_peak:.0f} at 300 images, {peak:.0f} at {len(resident_mib)}")
    assert peak - early_peak < 15  # the embeddings alone take 28 MiB
