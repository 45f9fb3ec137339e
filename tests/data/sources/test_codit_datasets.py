import json

import numpy as np
import pytest
from layouts import (
    MASK,
    OBJECTS,
    SCENE,
    SEGMENTS,
    list_record_names,
    make_builder,
    save_image,
    write_clevrtex,
    write_ffhq,
    write_movi_frames,
    write_octscenes,
    write_voc,
)
from PIL import Image
from support import make_image

from ocd import UserError
from ocd.data.images import read_image, read_mask
from ocd.data.sources import clevrtex, ffhq
from ocd.evaluation.segmentation.protocol import load_ground_truth, score_image

WRITERS = {"clevrtex": write_clevrtex, "octscenes": write_octscenes, "ffhq": write_ffhq}


def test_clevrtex_is_split_by_number_and_its_shapes_are_the_categories(records, tmp_path):
    root = write_clevrtex(tmp_path / "data")
    assert list_record_names(records(root, "train")) == ["CLEVRTEX_full_047999.png"]
    val = records(root / "clevrtex_full", "val")
    assert list_record_names(val) == ["CLEVRTEX_full_049000.png", "CLEVRTEX_full_049001.png"]
    assert val[1]["image"] == (root / f"{SCENE}.png").read_bytes()
    assert [clevrtex.SHAPES[i] for i in val[1]["categories"]] == ["monkey", "monkey", "cube"]
    np.testing.assert_array_equal(read_mask(val[1]["instances"]), MASK)
    assert val[1]["materials"][0] != val[1]["materials"][1] == val[1]["materials"][2]
    np.testing.assert_allclose(val[1]["rotations"], [[0, 1], [-1, 0], [0, -1]], atol=1e-6)


@pytest.mark.parametrize(
    "variant, given", [("outd", "a/b"), ("full", ""), ("full", "a/b/clevrtex_full/47")]
)
def test_clevrtex_render_passes_are_not_read_as_photos(tmp_path, variant, given):
    write_clevrtex(tmp_path / "a/b", variant=variant)
    with pytest.raises(UserError, match="CLEVRTex has files like"):
        make_builder(tmp_path / given, "train")


def test_clevrtex_images_without_masks_use_folder_dataset(tmp_path):
    for number in range(2):
        save_image(make_image(number), tmp_path / f"CLEVRTEX_full_{number:06}.png")
    assert make_builder(tmp_path, "train").name == "folder"


def test_octscenes_trains_on_every_frame_and_scores_half_of_each_sub_scene(records, tmp_path):
    root = write_octscenes(tmp_path / "data/256x256")
    train, val = (records(root, split) for split in ("train", "val"))
    assert list_record_names(train) == [f"4899_{frame:02}.png" for frame in range(60)]
    assert list_record_names(val) == [
        f"4900_{6 * part + i:02}.png" for part in range(10) for i in range(3)
    ]
    assert "instances" not in train[0]
    scores = score_image(load_ground_truth(val[0], 8), MASK)
    assert scores["mbo_instance"] == 100 and "mbo_class" not in scores
    with pytest.raises(UserError, match="one of OCTScenes' resolutions"):
        make_builder(root.parent, "train")


@pytest.mark.parametrize("flat", [False, True])
def test_ffhq_splits_by_number_at_min_crop_resolution(records, tmp_path, flat):
    root = write_ffhq(tmp_path / "data", flat=flat)
    save_image(make_image(0), root / "thumbnails128x128/59000/59997.png")
    train, val = (records(root, split, "ffhq") for split in ("train", "val"))
    assert [name[-9:-4] for name in list_record_names(train)] == ["59998", "59999"]
    assert [name[-9:-4] for name in list_record_names(val)] == ["65000", "65001", "65002"]
    assert "instances" not in val[0] and read_image(val[0]["image"]).size == (10, 10)
    assert read_image(records(root, "val", "ffhq", size=12)[0]["image"]).size == (20, 20)


@pytest.mark.parametrize(
    "name, file, content, message",
    [
        ("clevrtex", f"{SCENE}.png", None, "missing, such as .*049001.png"),
        ("clevrtex", f"{SCENE}_flat.png", None, "missing, such as .*049001_flat.png"),
        ("clevrtex", f"{SCENE}_flat.png", Image.new("L", (9, 9)), "049001_flat.png is 9 x 9"),
        ("clevrtex", f"{SCENE}_flat.png", Image.new("RGB", (8, 8)), "1_flat.png is a colour"),
        ("clevrtex", f"{SCENE}.json", OBJECTS[1:], "049001_flat.png has more objects"),
        ("clevrtex", f"{SCENE}.json", OBJECTS[:2], "049001.json does not give"),
        ("clevrtex", f"{SCENE}.json", [{"index": 1, "shape": "egg"}], "049001.json does not give"),
        ("octscenes", "image/4900_00.png", None, "missing, such as .*image/4900_00.png"),
        ("octscenes", f"{SEGMENTS}/4900_06.png", None, "missing, such as .*4999/4900_06.png"),
        ("octscenes", f"{SEGMENTS}/4900_06.png", Image.new("L", (9, 9)), "06.png is 9 x 9"),
        ("octscenes", f"{SEGMENTS}/4900_06.png", Image.new("RGB", (8, 8)), "06.png is a colour"),
        ("ffhq", "images1024x1024/65000/65001.png", None, "missing, such as .*65000/65001.png"),
    ],
)
def test_builder_error_names_missing_or_invalid_file(
    records, tmp_path, name, file, content, message
):
    path = WRITERS[name](tmp_path / "data") / file
    if isinstance(content, list):
        path.write_text(json.dumps({"objects": content}))
    else:
        content.save(path) if content else path.unlink()
    with pytest.raises(UserError, match=message):
        records(tmp_path / "data", "val", name)


@pytest.mark.parametrize("name", WRITERS)
def test_missing_data_error_describes_layout_and_url(tmp_path, name):
    with pytest.raises(UserError, match=r"no image of the train split.* like \S+png.* https://"):
        make_builder(tmp_path, "train", name)


def test_clevrtex_rejects_download_without_val_images(tmp_path):
    with pytest.raises(UserError, match="no image of the val split.* 49000 to 49999"):
        make_builder(write_clevrtex(tmp_path, [0, 1]), "val")


@pytest.mark.parametrize(
    "name, sizes",
    [
        ("clevrtex", {"train": (1, 48_000), "val": (2, 1000)}),
        ("octscenes", {"train": (60, 294_000), "val": (30, 3000)}),
        ("ffhq", {"train": (2, 60_000), "val": (3, 5000)}),
        ("voc", {"train": (3, 10_582), "val": (1, 1449)}),
        ("movi_c", {"val": (6, 6000)}),
    ],
)
def test_build_dataset_warns_on_incomplete_split(records, tmp_path, log, name, sizes):
    writers = WRITERS | {
        "voc": lambda root: write_voc(root, val_name="2007_000033"),
        "movi_c": write_movi_frames,
    }
    root = writers[name](tmp_path / "data")
    for split, (image_count, official) in sizes.items():
        records(root, split, name)
        assert (
            f"has {image_count} {split} images, where the official split has {official}" in log.text
        )


def test_build_dataset_does_not_warn_on_complete_split(records, tmp_path, log, monkeypatch):
    monkeypatch.setitem(ffhq.SPLITS, "train", range(999, 1001))
    assert len(records(write_ffhq(tmp_path / "data", [999, 1000]), "train", "ffhq")) == 2
    assert "Warning" not in log.text
