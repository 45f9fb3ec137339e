"""The layouts that labelling tools export, DAVIS, and VOC other than the 2012 archive."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from layouts import (
    MASK,
    list_record_names,
    make_builder,
    make_square,
    save_image,
    write_coco_subset,
    write_davis,
    write_voc,
)
from PIL import Image
from support import make_image

from ocd import UserError
from ocd.config import default_config
from ocd.data.datasets import get_default_split
from ocd.data.images import read_mask
from ocd.evaluation.segmentation.external_masks import score_masks
from ocd.evaluation.segmentation.protocol import load_ground_truth, score_image

# The annotation file, the image directory and the prefix of `file_name`, given a subset's name.
LAYOUTS = {
    "roboflow": ("{}/_annotations.coco.json", "{}", ""),
    "cvat": ("annotations/instances_{}.json", "images/{}", ""),
    "cvat_flat": ("annotations/instances_{}.json", "images", ""),
    "label_studio": ("result.json", "images", "images\\"),
    "label_studio_upload": ("result.json", "images", "../../media/upload/1/"),
    "fiftyone": ("labels.json", "data", ""),
    "fiftyone_splits": ("{}/labels.json", "{}/data", ""),
}
IMAGE_NAMES = [f"{index}.a b.png" for index in range(6)]


def write_export(root, layout, subsets, annotations=None):
    path, directory, prefix = LAYOUTS[layout]
    for subset, image_names in subsets.items():
        paths = root / path.format(subset), root / directory.format(subset)
        write_coco_subset(*paths, image_names, annotations, prefix)
    return root


def get_scored_split(root):
    data = default_config().data
    data.dir = str(root)
    return get_default_split(data)


def score_directory(masks, root, split=None, dataset=None):
    return score_masks(masks, dataset, str(root), None, split, 512).summarize_scores()


@pytest.mark.parametrize(
    "layout, subsets",
    [
        ("roboflow", ("train", "valid", "test")),
        ("cvat", ("Train", "Validation", "Test")),
        ("cvat_flat", ("default", "val", "test")),
        ("fiftyone_splits", ("train", "validation", "test")),
    ],
)
def test_export_keeps_its_own_splits(tmp_path, records, layout, subsets):
    root = write_export(tmp_path / "data", layout, {name: [f"{name}.png"] for name in subsets})
    assert get_scored_split(root) == "val"
    for split, subset in zip(("train", "val", "test"), subsets, strict=True):
        (record,) = records(root, split)
        assert (
            list_record_names([record]) == [f"{subset}.png"]
            and read_mask(record["instances"]).sum() == 64
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_export_with_one_split_scores_all_images(tmp_path, layout):
    root = write_export(tmp_path / "data", layout, {"train": IMAGE_NAMES})
    for name in IMAGE_NAMES:
        save_image(Image.new("L", (16, 16)), tmp_path / "blank" / name)
    scores = score_directory(tmp_path / "blank", root)
    assert (scores["images"], scores["mbo_instance"]) == (6, 25)


@pytest.mark.parametrize("layout", ["cvat", "label_studio", "fiftyone"])
def test_export_with_one_split_holds_out_as_folder_does(tmp_path, layout):
    root = write_export(tmp_path, layout, {"default": IMAGE_NAMES})
    train, val = (make_builder(root, split, held_out=0.4) for split in ("train", "val"))
    assert (
        train.compute_fingerprints()[0]
        == make_builder(root, "train", "folder", held_out=0.4).compute_fingerprints()[0]
    )
    assert sorted(path.name for path in [*train.files, *val.files]) == IMAGE_NAMES
    assert val.has_masks


def test_export_without_val_holds_out_from_train_and_scores_test(tmp_path):
    write_export(tmp_path, "roboflow", {"train": IMAGE_NAMES, "test": ["t.png"]})
    files = [*make_builder(tmp_path, "train").files, *make_builder(tmp_path, "val").files]
    assert sorted(path.name for path in files) == IMAGE_NAMES
    assert get_scored_split(tmp_path) == "test"


def test_roboflow_augmented_copies_stay_in_one_split(tmp_path):
    copies = [f"{image}_jpg.rf.{copy:032x}.jpg" for image in range(4) for copy in range(3)]
    write_export(tmp_path, "roboflow", {"train": copies})
    train, val = ({p.name[0] for p in make_builder(tmp_path, s).files} for s in ("train", "val"))
    assert train and val and not train & val


def test_roboflow_export_in_another_format_trains_on_train_images_only(tmp_path, records):
    for name in ("train/a.jpg", "train/a_mask.png", "valid/b.jpg", "test/c.jpg"):
        save_image(make_image(0), tmp_path / "data" / name)
    (tmp_path / "data/README.roboflow.txt").touch()
    assert list_record_names(records(tmp_path / "data", "train")) == ["a.jpg"]
    with pytest.raises(UserError, match="Export it as COCO Segmentation"):
        score_directory(tmp_path, tmp_path / "data")


def test_box_only_export_trains_but_is_not_scored(tmp_path, records):
    box = make_square(2, 2, 8, segmentation=[])
    root = write_export(tmp_path / "data", "label_studio", {"default": IMAGE_NAMES}, [box])
    assert len(records(root, "train")) + len(records(root, "val")) == 6
    with pytest.raises(UserError, match="result.json: annotation 101 .* bounding box"):
        score_directory(tmp_path, root)


def test_label_studio_image_without_size_or_annotations_is_kept(tmp_path, records):
    write_coco_subset(tmp_path / "result.json", tmp_path / "images", ["a.png"], [], width=None)
    assert not read_mask(records(tmp_path, "all")[0]["instances"]).any()


def test_unannotated_frames_do_not_raise_the_scores_of_blank_masks(tmp_path):
    squares = [make_square(0, 0, 8), make_square(8, 8, 8)]
    root = write_export(tmp_path / "data", "cvat", {"default": IMAGE_NAMES}, squares)
    content = json.loads((path := root / "annotations/instances_default.json").read_text())
    path.write_text(json.dumps(content | {"annotations": content["annotations"][:2]}))
    for name in IMAGE_NAMES:
        save_image(Image.new("L", (16, 16)), tmp_path / "blank" / name)
    scores = score_directory(tmp_path / "blank", root)
    assert (scores["images"], scores["fg_ari"], scores["ari"]) == (6, 0, 0)


def test_dataset_name_coco_reads_an_export(tmp_path):
    write_export(tmp_path, "roboflow", {"train": ["a.png"], "valid": ["b.png"]})
    assert make_builder(tmp_path, "val", "coco").files == [tmp_path / "valid/b.png"]


def test_labels_in_another_format_leave_a_plain_directory(tmp_path):
    write_export(tmp_path, "fiftyone", {"default": IMAGE_NAMES})
    (tmp_path / "labels.json").write_text(json.dumps({"classes": [], "labels": {}}))
    assert make_builder(tmp_path, "val").name == "folder"


def test_file_name_matches_a_decomposed_name_on_disk(tmp_path):
    write_export(tmp_path, "fiftyone", {"default": ["é.png"]})
    path = (tmp_path / "data/é.png").rename(tmp_path / unicodedata.normalize("NFD", "data/é.png"))
    builder = make_builder(tmp_path, "all")
    assert builder.has_masks and builder.files == [path]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_annotation_file_may_have_a_bom_and_crlf(tmp_path, encoding):
    path = write_export(tmp_path, "fiftyone", {"default": ["é.png"]}) / "labels.json"
    text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    builder = make_builder(tmp_path, "all")
    assert builder.has_masks and builder.files == [tmp_path / "data/é.png"]


def test_two_names_never_resolve_to_one_file(tmp_path):
    write_export(tmp_path, "fiftyone", {"default": ["a.png", "x/a.png"]})
    shutil.rmtree(tmp_path / "data/x")
    with pytest.raises(UserError, match="lists both a.png and x/a.png"):
        make_builder(tmp_path, "all")


def test_ambiguous_training_subsets_are_an_error(tmp_path):
    write_export(tmp_path, "cvat", {"Train": ["a.png"], "default": ["b.png"], "val": ["c.png"]})
    with pytest.raises(UserError, match="several subsets for the split 'train': Train, default"):
        make_builder(tmp_path, "train")


def test_dataset_in_a_subdirectory_is_not_read_as_photos(tmp_path):
    write_davis(tmp_path / "download", {"val": ["a"]})
    with pytest.raises(UserError, match="contains the dataset .*download"):
        make_builder(tmp_path, "train")


def test_davis_keeps_its_splits_and_ids(tmp_path, records):
    mask = np.where(MASK == 1, 255, MASK).astype(np.uint8)
    write_davis(tmp_path / "data/DAVIS", {"train": ["a"], "val": ["b"]}, mask)
    assert list_record_names(records(tmp_path / "data", "train")) == ["a/00000.jpg", "a/00001.jpg"]
    val = records(tmp_path / "data", "val")
    assert list_record_names(val) == ["b/00000.jpg", "b/00001.jpg"]
    truth = load_ground_truth(val[0], 8)
    np.testing.assert_array_equal(truth.instances, np.where(mask == 255, 0, mask))
    np.testing.assert_array_equal(truth.overlap, mask == 255)


def test_davis_with_one_list_holds_out_whole_sequences(tmp_path):
    write_davis(tmp_path, {"val": ["a", "b", "c"]})
    train, val = (make_builder(tmp_path, split).files for split in ("train", "val"))
    assert len(train) + len(val) == 6 and {path.suffix for path in train} == {".jpg"}
    assert not {path.parent for path in train} & {path.parent for path in val}
    for split in (None, "val"):
        assert score_directory(tmp_path / "Annotations/480p", tmp_path, split)["images"] == 6


def test_davis_2016_masks_have_255_as_the_object(tmp_path, records):
    root = write_davis(tmp_path / "data", {"val": ["a"]}, np.uint8(MASK > 1) * 255)
    (root / "ImageSets/2017").rename(root / "ImageSets/480p")
    line = "/JPEGImages/480p/a/00000.jpg /Annotations/480p/a/00000.png \n"
    (root / "ImageSets/480p/val.txt").write_text(line)
    np.testing.assert_array_equal(read_mask(records(root, "all")[0]["instances"]), MASK > 1)


def test_davis_with_a_missing_mask_is_not_scored(tmp_path):
    write_davis(tmp_path, {"train": ["a"], "test-dev": ["b"]})
    (tmp_path / "Annotations/480p/b/00001.png").unlink()
    with pytest.raises(UserError, match="1 of the 2 masks are missing, such as .*b/00001.png"):
        score_directory(tmp_path, tmp_path, "test")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["davis", "roboflow", "cvat"])
def test_export_in_a_bucket_reads_as_on_disk(tmp_path, records, bucket, layout):
    root = tmp_path / "data"
    if layout == "davis":
        write_davis(root, {"val": ["a", "b"]})
    else:
        write_export(root, layout, {"train": IMAGE_NAMES[:3]})
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        (bucket / path.relative_to(root).as_posix()).write_bytes(path.read_bytes())
    for split in ("train", "val"):
        np.testing.assert_equal(records(bucket, split), records(root, split))


def test_voc_2007_trains_on_its_train_list(tmp_path, records):
    lists = write_voc(tmp_path / "data/VOCdevkit/VOC2007") / "ImageSets/Segmentation"
    (lists / "trainaug.txt").rename(lists / "trainval.txt")
    (lists / "test.txt").write_text("c\n")
    assert list_record_names(records(tmp_path / "data", "train")) == ["a.jpg"]
    assert [path.name for path in make_builder(tmp_path / "data", "test").files] == ["c.jpg"]
    assert make_builder(tmp_path / "data", "val").official_count is None


def test_empty_voc_val_list_is_an_error(tmp_path):
    (write_voc(tmp_path) / "ImageSets/Segmentation/val.txt").write_text("")
    with pytest.raises(UserError, match="val.txt lists no images"):
        make_builder(tmp_path, "val")


def test_voc_training_list_loses_its_val_images(tmp_path):
    (write_voc(tmp_path) / "ImageSets/Segmentation/trainaug.txt").write_text("a\nv\n")
    assert [path.name for path in make_builder(tmp_path, "train").files] == ["a.jpg"]


@pytest.mark.parametrize("name", ["my photo 1", "x_png.rf.0a", "v1.2 final"])
@pytest.mark.parametrize("line", ["{0}", "JPEGImages/{0}.jpg SegmentationClass/{0}.png"])
def test_voc_names_may_have_dots_and_spaces(tmp_path, name, line):
    write_voc(tmp_path, val_name=name)
    (tmp_path / "ImageSets/Segmentation/val.txt").write_text(line.format(name))
    assert make_builder(tmp_path, "val").files[0].name == f"{name}.jpg"


@pytest.mark.parametrize("has_list", [True, False])
def test_voc_export_without_val_list_has_color_masks(tmp_path, records, has_list):
    root, colors = tmp_path / "data", np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0], [0, 0, 255]])
    for seed, name in enumerate("abc"):
        save_image(make_image(seed, 8, 8), root / f"JPEGImages/{name}.PNG")
        save_image(Image.fromarray(colors[MASK]), root / f"SegmentationObject/{name}.png")
        save_image(Image.fromarray(colors[np.sign(MASK)]), root / f"SegmentationClass/{name}.png")
    (root / "labelmap.txt").write_text("background:0,0,0::\ncat:128,0,0::\n")
    if has_list:
        (root / "ImageSets/Segmentation").mkdir(parents=True)
        (root / "ImageSets/Segmentation/default.txt").write_text("a\nb\nc\n")
    files = [*make_builder(root, "train").files, make_builder(root, "val").files[0]]
    assert {path.parent.name for path in files} == {"JPEGImages"}
    all_records = records(root, get_scored_split(root))
    scores = score_image(load_ground_truth(all_records[0], 8), MASK)
    assert (len(all_records), scores["mbo_instance"]) == (3, 100)
    assert scores["mbo_class"] == pytest.approx(100 / 3)


def test_box_only_voc_export_keeps_test_out_of_training(tmp_path):
    for seed, name in enumerate("abt"):
        save_image(make_image(seed), tmp_path / f"JPEGImages/{name}.jpg")
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name, text in {"trainval": "a\nb", "test": "t", "cat_test": "t -1"}.items():
        (tmp_path / f"ImageSets/Main/{name}.txt").write_text(text)
    files = [*make_builder(tmp_path, "train").files, *make_builder(tmp_path, "val").files]
    assert sorted(path.stem for path in files) == ["a", "b"]
    with pytest.raises(UserError, match="has no SegmentationObject/"):
        score_directory(tmp_path, tmp_path)


def test_roboflow_sample_scores_its_true_masks(shared, tmp_path):
    """The expected masks take, for each pixel, the smallest annotation that pycocotools gives."""
    from pycocotools.coco import COCO

    reference = COCO(shared / "data/roboflow/test/_annotations.coco.json")
    for image_id, image in reference.imgs.items():
        smallest_area = np.full((image["height"], image["width"]), np.inf)
        expected = np.zeros_like(smallest_area, np.uint8)
        for index, annotation in enumerate(reference.imgToAnns[image_id], start=1):
            mask = reference.annToMask(annotation) > 0
            is_smallest = mask & (mask.sum() < smallest_area)
            expected[is_smallest], smallest_area[is_smallest] = index, mask.sum()
        save_image(Image.fromarray(expected), tmp_path / f"{image['file_name']}.png")
    assert score_directory(tmp_path, shared / "data/roboflow", "test")["mbo_instance"] > 99
