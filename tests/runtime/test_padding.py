from itertools import cycle, islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ocd.runtime.padding import split_into_padded_batches, take_padded_batch

ARRAYS = arrays(np.uint8, array_shapes(max_dims=3, max_side=12))
BATCH_SIZES = st.integers(1, 30)


@given(ARRAYS, BATCH_SIZES)
def test_take_padded_batch_repeats_the_examples_cyclically(values, batch_size):
    expected = np.stack(list(islice(cycle(values), batch_size)))
    np.testing.assert_array_equal(take_padded_batch(values, batch_size), expected, strict=True)


@given(ARRAYS, BATCH_SIZES)
def test_split_into_padded_batches_marks_each_row_valid_once(values, batch_size):
    batches = split_into_padded_batches(values, batch_size)
    valid_examples = [batch.values[: batch.valid_count] for batch in batches]
    assert all(len(examples) > 0 for examples in valid_examples)
    np.testing.assert_array_equal(np.concatenate(valid_examples), values, strict=True)


@given(ARRAYS, BATCH_SIZES)
def test_split_into_padded_batches_pads_with_the_first_examples(values, batch_size):
    batches = [batch.values for batch in split_into_padded_batches(values, batch_size)]
    assert {len(batch) for batch in batches} == {batch_size}
    expected = list(islice(cycle(values), len(batches) * batch_size))
    np.testing.assert_array_equal(np.concatenate(batches), expected)


def test_split_into_padded_batches_yields_nothing_for_an_empty_array():
    assert list(split_into_padded_batches(np.arange(0), 4)) == []
