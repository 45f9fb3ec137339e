import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import list_record_names, write_voc
from PIL import Image

from ocd import UserError
from ocd.data.images import read_mask
from ocd.data.sources import voc
from ocd.data.transforms import crop_mask_center
from ocd.evaluation.segmentation.protocol import load_ground_truth, score_image


def test_voc_sample_matches_authors_scores(shared, records):
    (record,) = records(shared / "data/voc", "val", "voc")
    height, width = read_mask(record["instances"]).shape
    y, x = np.indices((height, width))
    grid = crop_mask_center(3 * (2 * y // height) + 3 * x // width, 512)
    scores = score_image(load_ground_truth(record, 512), grid)
    expected = {"fg_ari": -0.9844, "mbo_instance": 24.4516, "mbo_class": 24.4516}
    expected |= {"miou_instance": 24.9287, "miou_class": 24.9287}
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-3)


def test_voc_layouts_produce_equal_records(records, tmp_path):
    official = write_voc(tmp_path / "one/VOCdevkit/VOC2012")
    roots = [
        official,
        official.parent,
        tmp_path / "one",
        write_voc(tmp_path / "two", "images", "sets"),
    ]
    for split, expected in [("trainaug", ["a.jpg", "b.jpg", "c.jpg"]), ("val", ["v.jpg"])]:
        first, *others = (records(root, split) for root in roots)
        assert list_record_names(first) == expected and others == 3 * [first]


def test_voc_class_scores_use_class_mask_with_void_segment(records, tmp_path):
    truth = load_ground_truth(records(write_voc(tmp_path / "voc"), "val")[0], 40)
    by_class = np.tile(np.repeat([0, 1, 1, 2], 10), (40, 1))
    scores = score_image(truth, by_class)
    assert (scores["mbo_class"], scores["mbo_instance"]) == pytest.approx((100, 200 / 3))
    assert scores["miou_class"] == pytest.approx(100 * (2 + 360 / 520) / 3)


def test_trainaug_is_made_from_sbds_lists_and_never_replaced_by_train(records, tmp_path):
    root = write_voc(tmp_path / "voc/VOCdevkit/VOC2012", val_name="2007_000033")
    (root / "ImageSets/Segmentation/trainaug.txt").unlink()
    with pytest.raises(UserError, match="trainaug.txt is missing.* SBD"):
        records(tmp_path / "voc", "train")
    (sbd := tmp_path / "voc" / voc.SBD).mkdir(parents=True)
    (sbd / "train.txt").write_text("b\n2007_000033\n")
    (sbd / "val.txt").write_text("c\nb\n")
    assert list_record_names(records(tmp_path / "voc", "train")) == ["a.jpg", "b.jpg", "c.jpg"]


@given(
    st.sets(st.from_regex(r"20[0-9]{2}_[0-9]{6}", fullmatch=True), min_size=1),
    st.sampled_from(
        [
            "{0}",
            "{0}.jpg ",
            "JPEGImages\\{0}.jpg",
            "/JPEGImages/{0}.jpg /SegmentationClassAug/{0}.png",
        ]
    ),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_read_list_ignores_line_format_and_encoding(tmp_path_factory, ids, line, end, encoding):
    path = tmp_path_factory.getbasetemp() / "list.txt"
    path.write_bytes(end.join(map(line.format, ids)).encode(encoding))
    assert voc.read_list(path) == sorted(ids)


@pytest.mark.parametrize(
    "file, content, message",
    [
        ("JPEGImages/v.jpg", None, "lacks 1 of the 1 images .* v.jpg"),
        ("SegmentationClass/v.png", None, "missing, such as .*Class/v.png"),
        ("SegmentationObject/v.png", Image.new("L", (9, 9)), "v.png is 9 x 9"),
        ("SegmentationObject/v.png", Image.new("RGB", (40, 40)), "v.png is a colour image"),
    ],
)
def test_builder_error_names_missing_or_invalid_file(records, tmp_path, file, content, message):
    path = write_voc(tmp_path / "voc") / file
    content.save(path) if content else path.unlink()
    with pytest.raises(UserError, match=message):
        records(tmp_path / "voc", "val")
