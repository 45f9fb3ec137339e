import csv
import itertools

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy.stats import rankdata
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score

from ocd import metrics
from ocd.data.builder import build_dataset
from ocd.data.images import read_mask
from ocd.data.sources import coco
from ocd.data.transforms import crop_mask_center, renumber_labels
from ocd.evaluation.segmentation import scores
from ocd.evaluation.segmentation.protocol import (
    GroundTruth,
    average_over_images,
    load_ground_truth,
    score_image,
)

pixel_pairs = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=1, max_size=60)


def check_against_scikit_learn(true, predicted):
    table = scores.compute_contingency_table(true, predicted)
    assert scores.compute_ari(table) == pytest.approx(
        adjusted_rand_score(true, predicted), abs=1e-9
    )
    assert scores.compute_ami(table) == pytest.approx(
        adjusted_mutual_info_score(true, predicted), abs=1e-7
    )


@given(pixel_pairs)
def test_ari_and_ami_match_scikit_learn(pairs):
    check_against_scikit_learn(*np.array(pairs).T)


@given(st.integers(0, 1000), st.floats(0, 1), st.sampled_from([500, 20_000]))
def test_ari_and_ami_match_scikit_learn_on_large_uneven_segments(seed, agreement, pixels):
    rng = np.random.default_rng(seed)
    true, other = (rng.choice(5, pixels, p=rng.dirichlet([0.4] * 5)) for _ in range(2))
    check_against_scikit_learn(true, np.where(rng.random(pixels) < agreement, true, other))


@given(pixel_pairs)
def test_mbo_and_miou_match_a_search_over_masks(pairs):
    true, predicted = np.array(pairs).T

    def compute_iou(t, p):
        a, b = true == t, predicted == p
        return (a & b).sum() / max((a | b).sum(), 1)

    ids = range(true.max() + 1)
    best = np.mean([max(compute_iou(t, p) for p in range(4)) for t in ids])
    matched = max(sum(map(compute_iou, ids, order)) for order in itertools.permutations(range(5)))
    overlaps = scores.compute_iou(scores.compute_contingency_table(true, predicted))
    assert scores.compute_mbo(overlaps) == pytest.approx(best)
    assert scores.compute_miou(overlaps) == pytest.approx(matched / len(ids))


@given(st.integers(1, 700), st.integers(1, 700), st.sampled_from([32, 224, 512]))
def test_crop_mask_center_matches_opencv(height, width, size):
    width = int(np.clip(width, height / 5 + 1, height * 5))
    mask = np.random.default_rng(0).integers(0, 255, (height, width), np.uint8)
    factor = size / min(height, width)
    resized_height, resized_width = round(height * factor), round(width * factor)
    resized = cv2.resize(mask, (resized_width, resized_height), interpolation=cv2.INTER_NEAREST)
    expected = resized[(resized_height - size) // 2 :, (resized_width - size) // 2 :][:size, :size]
    np.testing.assert_array_equal(crop_mask_center(mask, size), expected)


def score_pixel_row(instances, overlap, predicted, categories):
    truth = GroundTruth(np.array([instances]), np.array([overlap], bool), np.array(categories, int))
    return score_image(truth, np.array([predicted], np.uint8))


def test_score_image_counts_an_emptied_instance_unless_last():
    assert score_pixel_row([0, 1, 2], [0, 1, 0], [0, 1, 255], [1, 1])["mbo_instance"] == 50
    assert score_pixel_row([0, 2, 1], [0, 1, 0], [0, 1, 255], [1, 1])["mbo_instance"] == 100


def test_class_scores_merge_the_instances_of_a_category():
    row = score_pixel_row([0, 1, 3, 4], [0] * 4, [0, 1, 1, 2], [9, 5, 9, 2])
    assert row["mbo_class"] == 100
    assert row["mbo_instance"] == pytest.approx(200 / 3)
    assert row["fg_miou_instance"] == pytest.approx(50)
    assert row["miou_instance"] == pytest.approx(62.5)


def test_average_over_images_omits_empty_images_from_mbo_only():
    empty = score_pixel_row([0, 0], [0, 0], [0, 1], [])
    split = score_pixel_row([1, 1], [0, 0], [0, 1], [1])
    means = average_over_images([empty, split])
    assert (means["fg_ari"], means["mbo_instance"]) == (50, 50)
    assert "mbo_instance" not in average_over_images([empty])


def test_score_image_matches_coda_reference(shared, tmp_path):
    with (shared / "reference" / "coco_grid_scores.csv").open() as file:
        expected = {row.pop("image"): row for row in csv.DictReader(file)}
    # Their renumbering turns an object that fills the crop into background.
    corrected = [0, 25.1073, 25.1073, 62.5537, 62.5537]
    expected["000000099053.jpg"] = dict(zip(expected["000000099053.jpg"], corrected, strict=True))

    records = build_dataset(
        coco.make_official_layout_builder("val", shared / "data" / "coco"), tmp_path
    ).records
    assert len(records) == len(expected) == 128
    for example in records:
        height, width = read_mask(example["instances"]).shape
        y, x = np.indices((height, width))
        grid = crop_mask_center(3 * (2 * y // height) + 3 * x // width, 512)
        actual, name = score_image(load_ground_truth(example, 512), grid), example["name"].decode()
        for key, value in expected[name].items():
            assert actual[key] == pytest.approx(float(value), abs=0.01, nan_ok=True), (name, key)


@given(
    arrays(
        np.int64, array_shapes(min_dims=2, max_dims=2, max_side=30), elements=st.integers(0, 2**40)
    )
)
def test_renumbering_keeps_the_order_and_the_background(mask):
    for given_mask in (mask, mask.T, np.arange(mask.size).reshape(mask.shape)):
        expected = rankdata(np.append(given_mask, 0), "dense")[:-1] - 1
        np.testing.assert_array_equal(
            renumber_labels(given_mask), expected.reshape(given_mask.shape)
        )


def test_segmentation_accepts_lists_tensors_and_images():
    true, predicted = np.random.default_rng(0).integers(0, 4, (2, 9, 9), np.uint8)
    expected = metrics.segmentation(true, predicted)
    for form in (np.ndarray.tolist, torch.tensor, Image.fromarray):
        assert metrics.segmentation(form(true), form(predicted)) == expected
