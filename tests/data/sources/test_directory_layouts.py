"""Masks and evaluation images are not trained on, and `folder` reads as ocd 0.2 did."""

import pytest
from layouts import MASK, make_builder, save_image, write_coco_subset
from PIL import Image
from support import make_image

from ocd import UserError
from ocd.config import default_config
from ocd.data.datasets import get_default_split
from ocd.data.images import OUTPUT_MARKER
from ocd.data.training_split import find_training_split
from ocd.storage import hash_json

SPLITS = ("train", "val", "test")


def write_files(root, *patterns, splits=SPLITS):
    """Writes a file for each pattern, split and index. Fingerprints read only names and sizes."""
    paths = {root / p.format(split=s, index=i) for p in patterns for s in splits for i in range(3)}
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")
    return sorted(paths)


def make_data(root, name="auto"):
    data = default_config().data
    data.update(name=name, dir=str(root), size=6, min_crop=1.0)
    return data


@pytest.mark.parametrize(
    "subsets, is_output, image_directory, expected",
    [
        (["train", "valid", "test"], True, None, "roboflow"),
        (["train", "valid", "test"], False, "images", "roboflow"),
        (["train"], False, None, "roboflow"),
        (["images"], True, None, "label_studio"),
        (["images"], False, None, "folder"),
    ],
)
def test_masks_directory_overrides_only_a_single_subset_export(
    tmp_path, subsets, is_output, image_directory, expected
):
    for subset in subsets:
        annotations = "result.json" if subset == "images" else f"{subset}/_annotations.coco.json"
        write_coco_subset(tmp_path / annotations, tmp_path / subset, ["a.png", "b.png"])
    for name in ("a.png", "b.png"):
        save_image(Image.fromarray(MASK), tmp_path / "masks" / name)
        if image_directory:
            save_image(make_image(0, 8, 8), tmp_path / image_directory / name)
    if is_output:
        (tmp_path / "masks" / OUTPUT_MARKER).touch()
    builder = make_builder(tmp_path, "val")
    assert (builder.name, builder.has_masks) == (expected, True)


@pytest.mark.parametrize(
    "images, masks",
    [
        ("{split}/{index}.jpg", None),
        ("download/{split}/cats/{index}.jpg", None),
        ("{split}/Images/{index}.jpg", "{split}/Masks/{index}.png"),
        ("images/{split}/{index}.jpg", "masks/{split}/{index}.png"),
        ("{split}_images/{index}.jpg", "{split}_masks/{index}.png"),
        ("{split}/{index}.jpg", "{split}_masks/{index}_mask.png"),
    ],
)
def test_auto_honors_split_directories(tmp_path, images, masks):
    expected_images = {s: write_files(tmp_path, images, splits=[s]) for s in SPLITS}
    expected_masks = {s: write_files(tmp_path, masks, splits=[s]) if masks else [] for s in SPLITS}
    for split in SPLITS:
        builder = make_builder(tmp_path, split)
        assert builder.files == expected_images[split]
        assert builder.optional_files == expected_masks[split]
    assert get_default_split(make_data(tmp_path)) == "val"


def test_auto_without_val_directory_holds_out_from_train(tmp_path):
    expected = write_files(tmp_path, "train/images/{index}.jpg")
    write_files(tmp_path, "train/masks/{index}.png", "test/images/{index}.jpg")
    train, val = (make_builder(tmp_path, split).files for split in ("train", "val"))
    assert sorted([*train, *val]) == expected
    assert get_default_split(make_data(tmp_path)) == "test"


def test_auto_pairs_directories_by_their_file_names(tmp_path):
    images = write_files(tmp_path, "PNGImages/{index}.png")
    masks = write_files(tmp_path, "PedMasks/{index}_mask.png")
    builder = make_builder(tmp_path, "all")
    assert (builder.files, builder.optional_files) == (images, masks)


def test_auto_reads_class_directories_as_photos(tmp_path):
    patterns = "face_masks/{index}.jpg", "vehicles/train/{index}.jpg", "test/{index}.jpg"
    expected = write_files(tmp_path, *patterns)
    assert make_builder(tmp_path, "all").files == expected


@pytest.mark.parametrize(
    "patterns, message",
    [
        (["{split}/{index}.jpg", "extra/{index}.jpg"], "3 images.*extra.*in none of them"),
        (["{index}.jpg", "{index}_mask.png"], "0_mask.png is a mask"),
        (["a/{index}.jpg", "b/{index}.jpg", "masks/{index}.png"], "several image directories"),
        (["a/b/JPEGImages/0.jpg", "a/b/SegmentationObject/0.png"], "contains the dataset .*a/b,"),
    ],
)
def test_auto_refuses_an_ambiguous_layout(tmp_path, patterns, message):
    write_files(tmp_path, *patterns)
    with pytest.raises(UserError, match=message):
        make_builder(tmp_path, "train")


@pytest.mark.parametrize(
    "directories, ignored",
    [
        (["Annotations/480p/a", "JPEGImages/480p/a"], []),
        (["JPEGImages", "SegmentationClass", "SegmentationObject"], []),
        (["Images", "Masks"], []),
        (["test", "train", "val"], []),
        (["album"], ["album/a.mpo", "album/b.HIF"]),
    ],
)
def test_find_training_split_recovers_a_plain_reading(tmp_path, directories, ignored):
    paths = write_files(tmp_path, *(f"{name}/{{index}}.png" for name in directories))
    write_files(tmp_path, *ignored)
    names = [path.relative_to(tmp_path).as_posix() for path in paths]
    names.remove(min(names, key=hash_json))  # with held_out=0, only the lowest hash is held out
    fingerprint = hash_json("folder", "train", {"side": 6}, names, [1] * len(names))
    (data := make_data(tmp_path)).held_out = 0.0
    assert find_training_split(fingerprint, data)
    data.name = "folder"
    assert find_training_split(fingerprint, data)
