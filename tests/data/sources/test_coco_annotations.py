"""Annotations in COCO format, through `ocd score`."""

import json
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from layouts import list_record_names, make_builder, make_square, save_image, write_coco_subset
from PIL import Image
from pycocotools import mask as rle

from ocd import UserError
from ocd.data.images import read_mask
from ocd.evaluation.segmentation.external_masks import score_masks

OFFICIAL_URL = "http://images.cocodataset.org/val2017/000000000001.jpg"
SQUARE = np.zeros((16, 16), np.uint8)
SQUARE[2:10, 2:10] = 1


def compute_counts(mask):
    runs = [len(list(run)) for _, run in groupby([0, *mask.ravel("F")])]
    return [runs[0] - 1, *runs[1:]]


def make_rle(counts, height=16, width=16):
    return {"size": [height, width], "counts": counts}


def compress_rle(code):
    return code | {"counts": rle.frPyObjects(code, *code["size"])["counts"].decode()}


def write_split(root, annotations, subset="val2017", **image_fields):
    path = root / f"annotations/instances_{subset}.json"
    write_coco_subset(path, root / subset, ["a.png"], annotations, **image_fields)
    return root


def score_mask(root, mask):
    save_image(Image.fromarray(mask), root / "predicted/a.png")
    return score_masks(root / "predicted", None, str(root), None, None, 16).summarize_scores()


COUNTS = compute_counts(SQUARE)


@pytest.mark.parametrize(
    "fields",
    [
        {"segmentation": make_rle(COUNTS), "iscrowd": 1},
        {"segmentation": compress_rle(make_rle(COUNTS)), "iscrowd": 1},
        {"segmentation": [[2, 2], [10, 2], [10, 10], [2, 10]]},
        {"segmentation": [[[2, 2], [10, 2], [10, 10], [2, 10]]]},
        {"segmentation": [2, 2, 10, 2, 10, 10, 2, 10]},
    ],
)
def test_segmentation_forms_score_as_the_polygon(tmp_path, fields):
    write_split(tmp_path, [make_square(2, 2, 8) | fields])
    assert score_mask(tmp_path, SQUARE)["mbo_instance"] == 100
    assert score_mask(tmp_path, 0 * SQUARE)["mbo_instance"] == 25


@pytest.mark.parametrize(
    "segmentation, cause",
    [
        (None, "bounding box"),
        ([], "bounding box"),
        ([[]], "no polygon"),
        ([[2, 2, 8, 8]], "no polygon"),
        ([COUNTS], "17 coordinates"),
        ([COUNTS[1:]], "far outside"),
        ([[0.1, 0.1, 0.6, 0.1, 0.6, 0.6]], "normalized"),
        ([[2, 2, 10, 2, 1e5, 10]], "far outside"),
        ([[2, 2, 10, 2, None, 10]], "nan"),
        ([[2, 2, 10, 2, "x", 10]], "neither a list of polygons"),
        (make_rle(COUNTS[:-1]), "covers 154 pixels"),
        (compress_rle(make_rle(COUNTS[:-1])), "covers 154 pixels"),
        (make_rle([*COUNTS, 1]), "covers 257 pixels"),
        (make_rle([300, -44]), "negative"),
        (make_rle("P"), "truncated"),
        (make_rle("b'0'"), "invalid character"),
        (make_rle([4], 2, 2), r"size \[2, 2\]"),
    ],
)
def test_invalid_segmentation_error_names_file_id_and_cause(tmp_path, segmentation, cause):
    write_split(tmp_path, [make_square(0, 0, 2), make_square(2, 2, 8, segmentation=segmentation)])
    with pytest.raises(UserError, match=f"instances_val2017.json: annotation 102 .*{cause}"):
        score_mask(tmp_path, SQUARE)


def test_line_with_zero_area_is_not_an_error(tmp_path):
    line = make_square(0, 0, 0, segmentation=[[1, 1, 9, 9]], area=0.0)
    write_split(tmp_path, [line, make_square(2, 2, 8)])
    assert score_mask(tmp_path, SQUARE)["mbo_instance"] == 100


@pytest.mark.parametrize("image_fields", [{}, {"coco_url": OFFICIAL_URL}])
def test_box_only_annotations_do_not_block_training(tmp_path, records, image_fields):
    for subset in ("train2017", "val2017"):
        write_split(tmp_path, [{"category_id": 1, "bbox": [2, 2, 8, 8]}], subset, **image_fields)
    for split in ("train", "val"):
        assert list_record_names(records(tmp_path, split)) == ["a.png"]
        assert not make_builder(tmp_path, split).has_masks


def test_cached_summary_of_a_large_file_follows_its_edits(tmp_path):
    write_split(tmp_path, [make_square(2, 2, 8, segmentation=[])], padding=500_000 * "x")
    assert not make_builder(tmp_path, "val").has_masks  # computes the summary
    assert not make_builder(tmp_path, "val").has_masks
    write_split(tmp_path, [make_square(2, 2, 8)], padding=500_000 * "x")
    assert score_mask(tmp_path, SQUARE)["mbo_instance"] == 100


@given(arrays(np.uint8, st.tuples(*2 * [st.integers(1, 70)]), elements=st.integers(0, 1)))
def test_compressed_rle_matches_pycocotools(mask):
    from ocd.data.sources import coco_segmentation

    code = rle.encode(np.asfortranarray(mask))
    segmentation = code | {"counts": code["counts"].decode()}
    coco_segmentation.check_segmentation({"segmentation": segmentation}, *mask.shape, False)
    assert coco_segmentation.encode_segmentation(segmentation, *mask.shape) == code


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_smaller_instance_is_on_top_in_any_file_order(tmp_path, records, order):
    squares = [make_square(0, 0, 12), make_square(2, 2, 8), make_square(4, 4, 2)]
    write_split(tmp_path, [squares[index] for index in order])
    expected = np.zeros((16, 16), np.uint8)
    for index, region in enumerate([slice(0, 12), slice(2, 10), slice(4, 6)]):
        expected[region, region] = order.index(index) + 1
    np.testing.assert_array_equal(read_mask(records(tmp_path, "val")[0]["instances"]), expected)
    assert score_mask(tmp_path, expected)["mbo_instance"] == 100


@pytest.mark.parametrize(
    "subset, url, expected",
    [("val2017", OFFICIAL_URL, 5000), ("val2014", OFFICIAL_URL, 40_504), ("val2017", "", None)],
)
def test_only_official_files_have_an_official_size(tmp_path, subset, url, expected):
    assert (
        make_builder(write_split(tmp_path, None, subset, coco_url=url), "val").official_count
        == expected
    )


def test_copied_coco_header_does_not_make_a_file_official(tmp_path):
    path = write_split(tmp_path, None) / "annotations/instances_val2017.json"
    info = {"info": {"description": "COCO 2017 Dataset"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | info))
    assert make_builder(tmp_path, "val").official_count is None


def test_coco_2014_keeps_its_splits(tmp_path, records):
    for subset in ("train2014", "val2014"):
        path = tmp_path / f"coco/annotations/instances_{subset}.json"
        write_coco_subset(path, tmp_path / "coco" / subset, [f"{subset}.png"])
    save_image(Image.new("RGB", (8, 8)), tmp_path / "coco/test2014/test.png")
    for split in ("train", "val"):
        assert list_record_names(records(tmp_path / "coco", split)) == [f"{split}2014.png"]
