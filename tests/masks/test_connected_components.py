import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.measure import label
from support import sample_normal

from ocd.masks.components import compute_coverage, find_components, make_one_hot

SEEDS = st.integers(0, 1000)


def sample_masks(seed, count=3):
    return torch.softmax(torch.tensor(sample_normal(count, 6, 9, seed=seed)), dim=0).numpy()


@settings(max_examples=20)
@given(SEEDS, st.integers(1, 5))
def test_components_match_scikit_image(seed, min_area):
    masks = sample_masks(seed)
    labels = label(masks.argmax(axis=0) + 1, connectivity=2).ravel()
    regions = [np.flatnonzero(labels == value).tolist() for value in np.unique(labels)]
    membership = find_components(masks, min_area).compute_membership().toarray()
    actual = [np.flatnonzero(row).tolist() for row in membership]
    assert sorted(actual) == sorted(region for region in regions if len(region) >= min_area)


@settings(max_examples=20)
@given(SEEDS, st.integers(6, 40), st.integers(9, 40))
def test_resized_component_matches_bilinear_upsampling(seed, height, width):
    margins = -np.abs(sample_normal(6, 9, seed=seed))
    top, left = seed % 5, seed % 7
    margins[top : top + 2, left : left + 3] *= -1
    components = find_components(np.stack([0.5 + margins / 20, 0.5 - margins / 20]), 1)
    index = components.labels[top, left] - 1
    (x, y, box_width, box_height), box_mask = components.resize_component(index, (height, width))
    upsampled = torch.nn.functional.interpolate(
        torch.tensor(margins)[None, None], (height, width), mode="bilinear"
    )[0, 0].numpy()
    mask = np.zeros((height, width), bool)
    mask[y : y + box_height, x : x + box_width] = box_mask
    assert (np.abs(upsampled[mask != (upsampled > 0)]) < 1e-3).all()
    assert box_mask[[0, -1]].any(axis=1).all() and box_mask[:, [0, -1]].any(axis=0).all()


def test_component_smaller_than_a_pixel_resizes_to_none():
    masks = np.stack([np.ones((9, 9), np.float32), np.zeros((9, 9), np.float32)])
    masks[:, 4, 4] = 0, 1
    assert find_components(masks, 1).resize_component(1, (1, 1)) is None


@settings(max_examples=10)
@given(SEEDS)
def test_coverage_is_the_mean_over_each_patch(seed):
    membership = make_one_hot(sample_masks(seed).argmax(axis=0).ravel(), 3)
    expected = membership.toarray().reshape(3, 3, 2, 3, 3).mean(axis=(2, 4)).reshape(3, 9)
    np.testing.assert_allclose(
        compute_coverage(membership, (6, 9), (3, 3)).toarray(), expected, 1e-6
    )
