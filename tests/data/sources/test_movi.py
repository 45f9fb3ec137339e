import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import (
    list_record_names,
    make_builder,
    make_movi_video,
    write_kubric,
    write_movi_frames,
)
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorflow_datasets.proto import tf_example_pb2

from ocd import UserError
from ocd.data.images import read_image, read_mask
from ocd.data.sources import tfrecords

SHARD = "movi_e/256x256/1.0.0/movi_e-validation.tfrecord-00001-of-00002"
FRAME = "validation/00000003/00000001"


@pytest.mark.parametrize("write", [write_kubric, write_movi_frames])
def test_movi_records_have_frame_masks_and_properties(records, tmp_path, write):
    root = write(tmp_path / "data")
    train, val = (records(root, split) for split in ("train", "val"))
    assert len(train) == 4 and "instances" not in train[0] and len(val) == 6
    for record, name in zip(val, list_record_names(val), strict=True):
        number, frame = map(int, name[:-4].split("/"))
        video = make_movi_video(number)
        np.testing.assert_array_equal(read_mask(record["instances"]), video["segmentations"][frame])
        np.testing.assert_array_equal(record["categories"], video["category"])
        np.testing.assert_array_equal(record["positions"], video["image_positions"][:, frame])
        np.testing.assert_array_equal(
            record["boxes"].reshape(3, 8, 3), video["bboxes_3d"][:, frame]
        )
        if write is write_kubric:
            np.testing.assert_array_equal(read_image(record["image"]), video["video"][frame])


def test_movi_variant_is_detected_from_any_parent_directory(tmp_path):
    write_kubric(tmp_path)
    found = [make_builder(directory, "val") for directory in (tmp_path / SHARD).parents[:4]]
    assert {(b.name, b.compute_fingerprints()) for b in found} == {
        ("movi_e", found[0].compute_fingerprints())
    }
    with pytest.raises(UserError, match="no records like movi_c/"):
        make_builder(tmp_path, "val", "movi_c")
    write_kubric(tmp_path, "movi_c")
    assert make_builder(tmp_path, "val", "movi_c").name == "movi_c"
    with pytest.raises(UserError, match="both MOVi-C and MOVi-E"):
        make_builder(tmp_path, "val")


@given(st.lists(st.binary(max_size=40), min_size=1, max_size=4), st.data())
def test_tfrecords_reader_accepts_only_intact_records(tmp_path_factory, values, data):
    stream, path = io.BytesIO(), tmp_path_factory.getbasetemp() / "records"
    for value in values:
        example = tf_example_pb2.Example()
        example.features.feature["x"].bytes_list.value.append(value)
        RecordWriter(stream).write(example.SerializeToString())

    def read_values(content):
        path.write_bytes(content)
        features = (
            tfrecords.read_features(path, offset) for offset in tfrecords.read_record_offsets(path)
        )
        return [feature["x"].bytes_list.value[0] for feature in features]

    assert read_values(content := bytearray(stream.getvalue())) == values
    with pytest.raises(UserError, match="records has a record that is truncated"):
        read_values(content[: -data.draw(st.integers(1, 16))])
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(UserError, match="records has a record that is truncated"):
        read_values(content)


def test_movi_error_names_missing_or_truncated_shard(records, tmp_path):
    path = write_kubric(tmp_path / "data") / SHARD
    path.write_bytes(path.read_bytes()[: tfrecords.read_record_offsets(path)[1]])
    with pytest.raises(UserError, match="00001-of-00002 has 1 videos, but .* lists 2"):
        records(tmp_path / "data", "val")
    path.unlink()
    with pytest.raises(UserError, match="missing, such as .*00001-of-00002"):
        records(tmp_path / "data", "val")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"segmentations": 2 * [np.zeros((9, 9), np.uint8)]}, "mask of 3/00000000.png in .* 9 x 9"),
        ({"segmentations": [np.zeros((8, 8), np.uint8)]}, "without 2 frames and masks"),
        ({"category": [1]}, "00000-of-00002 does not have MOVi's features"),
    ],
)
def test_movi_error_names_invalid_record(records, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        records(write_kubric(tmp_path / "data", edit=lambda video: video | change), "val")


@pytest.mark.parametrize(
    "ending, content, message",
    [
        (".jpg", None, "missing, such as .*00000001.jpg"),
        ("_mask.png", None, "missing, such as .*00000001_mask.png"),
        ("_mask.png", Image.new("L", (8, 8), 4), "00000001_mask.png has more objects"),
        ("_instances.json", {"category": [1, 2, 3]}, "00000001_instances.json does not give"),
    ],
)
def test_movi_error_names_missing_or_invalid_frame(records, tmp_path, ending, content, message):
    path = write_movi_frames(tmp_path / "data") / (FRAME + ending)
    if isinstance(content, dict):
        path.write_text(json.dumps(content))
    else:
        content.save(path) if content else path.unlink()
    with pytest.raises(UserError, match=message):
        records(tmp_path / "data", "val")


def test_movi_size_comes_from_dataset_info(records, tmp_path, log):
    root = write_kubric(tmp_path / "data")
    assert [make_builder(root, split).official_count for split in ("train", "val")] == [4, 6]
    assert len(records(root, "train")) == 4 and "official" not in log.text
