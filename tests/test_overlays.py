import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_cdt
from support import sample_normal

from ocd.masks.resize import compute_labels
from ocd.visualization.overlays import find_region_centers


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 40), st.integers(1, 40))
def test_region_centers_maximize_scipys_distance_to_the_border(seed, height, width):
    labels = compute_labels(sample_normal(4, 3, 3, seed=seed), (height, width))
    centers = find_region_centers(labels, grid_size=64)
    assert list(centers) == np.unique(labels).tolist()
    for label, (x, y) in centers.items():
        depths = distance_transform_cdt(np.pad(labels == label, 1), "taxicab")[1:-1, 1:-1]
        assert depths[int(y), int(x)] == depths.max()
