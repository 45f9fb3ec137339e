import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ocd.data.sources.coco_segmentation import _decompress_counts
from ocd.masks.rle import encode_rle


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2)), st.tuples(*4 * [st.integers(0, 4)]))
def test_encode_rle_gives_column_major_runs_of_padded_mask(box_mask, margins):
    left, top, right, bottom = margins
    expected = np.pad(box_mask, [(top, bottom), (left, right)])
    code = encode_rle(box_mask, (left, top, *box_mask.shape[::-1]), expected.shape)
    counts = _decompress_counts(code["counts"])
    assert code["size"] == list(expected.shape)
    assert np.array_equal(np.repeat(np.arange(len(counts)) % 2, counts), expected.T.ravel())
