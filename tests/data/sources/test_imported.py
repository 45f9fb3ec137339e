import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ocd import UserError
from ocd.config import default_config
from ocd.data.builder import build_dataset
from ocd.data.datasets import find_builder, override_data_config
from ocd.data.images import read_image, read_mask
from ocd.data.training_images import TrainingImages
from ocd.evaluation.held_out import find_exclusion

IMAGE = np.zeros((4, 6, 3), np.uint8)
LAB = SimpleNamespace()


@pytest.fixture(scope="module", autouse=True)
def importable_lab():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "lab", LAB)
        yield


def make_builder(function, split="val", **kwargs):
    LAB.load = function
    data = default_config().data
    data.update(name="lab:load", kwargs=kwargs)
    return find_builder(data, split)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(arrays(np.uint8, (3, 5, 3)), arrays(int, (3, 5), elements=st.sampled_from([0, 7, 2**40])))
def test_imported_example_keeps_pixels_and_partition(image, instances):
    record = make_builder(lambda split: [{"image": image, "instances": instances}]).make_example(0)
    np.testing.assert_array_equal(read_image(record["image"]), image)
    before, after = instances.ravel(), read_mask(record["instances"]).ravel()
    np.testing.assert_array_equal(after[:, None] == after, before[:, None] == before)
    np.testing.assert_array_equal(after == 0, before == 0)


def test_imported_dataset_is_rebuilt_when_one_pixel_changes(tmp_path):
    image = IMAGE.copy()
    for value in (1, 2):
        image[0, 0, 0] = value
        dataset = build_dataset(make_builder(lambda split: [{"image": image}]), tmp_path)
        assert np.asarray(read_image(dataset.records[0]["image"]))[0, 0, 0] == value


def test_imported_example_without_instances_is_unannotated(tmp_path):
    examples = [{"image": IMAGE}, {"image": IMAGE, "instances": np.ones((4, 6), bool)}]
    records = build_dataset(make_builder(lambda split: examples), tmp_path).records
    assert [bool(record["is_annotated"]) for record in records] == [False, True]


def test_evaluation_excludes_imported_training_images(tmp_path):
    def load_examples(split):
        return [{"image": IMAGE + value} for value in {"train": (1, 2), "val": (3, 2)}[split]]

    hashes = build_dataset(make_builder(load_examples, "train"), tmp_path).image_hashes
    builder = make_builder(load_examples)
    training_images = TrainingImages("", frozenset(hashes), complete=True)
    assert find_exclusion(training_images, builder, build_dataset(builder, tmp_path)).indices == {1}


def test_build_rejects_random_examples(tmp_path):
    class RandomImages(list):
        def __getitem__(self, index):
            return {"image": np.random.default_rng().integers(0, 256, (8, 8, 3), np.uint8)}

    with pytest.raises(UserError, match="lab:load changes each time"):
        build_dataset(make_builder(lambda split: RandomImages([0])), tmp_path)


@pytest.mark.parametrize(
    "examples, message",
    [
        (iter([]), "must return a sequence"),
        ([], "no examples for 'val'"),
        ([{"image": IMAGE}, {"pixels": IMAGE}], r"Example 1 .* 'image', but is \['pixels'\]"),
        ([{"image": IMAGE / 255}], "uint8 .* but has float64"),
        ([{"image": IMAGE.T}], r"\(h, w, 3\), but has uint8 and \(3, 6, 4\)"),
        ([{"image": IMAGE, "instances": np.ones((6, 4), int)}], r"\(4, 6\), but .* \(6, 4\)"),
        ([{"image": IMAGE, "instances": np.full((4, 6), -1)}], "instance id -1"),
    ],
)
def test_find_builder_names_broken_contract(examples, message):
    with pytest.raises(UserError, match=message) as raised:
        make_builder(lambda split: examples)
    assert "lab:load" in str(raised.value)


def test_find_builder_names_unexpected_kwargs():
    with pytest.raises(UserError, match="data.kwargs.*'count'"):
        make_builder(lambda split: [], count=3)


def test_find_builder_keeps_traceback_of_missing_file(tmp_path):
    with pytest.raises(RuntimeError) as raised:
        make_builder(lambda split: np.load(tmp_path / "missing.npy"))
    assert isinstance(raised.value.__cause__, FileNotFoundError)


@pytest.mark.parametrize(
    "name, root, expected",
    [(None, None, {"count": 3}), ("lab:other", None, {}), (None, "photos", {})],
)
def test_override_data_config_keeps_kwargs_only_for_their_function(name, root, expected):
    data = default_config().data
    data.update(name="lab:load", kwargs={"count": 3})
    assert override_data_config(data, name, root, None).kwargs == expected
