"""The detection metrics of `ocd evaluate` and `ocd score`."""

import json
import shutil

import numpy as np
import pytest
from layouts import make_square, save_image, write_coco_subset, write_voc
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import make_image, make_tiny_config, write_run

import ocd
from ocd import UserError, cli
from ocd.evaluation.detection import task
from ocd.evaluation.detection.external_detections import score_detection_file
from ocd.inference.detected_object import DetectedObject

STAT_NAMES = ["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "ar1", "ar10", "ar100"]
SQUARE = {"image_id": 0, "score": 0.5, "bbox": [2, 2, 8, 8]}


def encode_mask(mask):
    code = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return code | {"counts": code["counts"].decode()}


def make_result(image_id, score, box, size=(16, 16)):
    x, y, width, height = box
    mask = np.zeros(size, bool)
    mask[y : y + height, x : x + width] = True
    return {"image_id": image_id, "score": score, "bbox": box, "segmentation": encode_mask(mask)}


def score_content(content, root, directory=None, split=None):
    path = (directory or root) / "predicted.json"
    path.write_text(json.dumps(content))
    return score_detection_file(path, None, str(root), None, split).summarize_scores()


def write_export(root, annotations=None):
    write_coco_subset(root / "labels.json", root / "data", ["a.png", "b.png"], annotations)
    return root


def add_unannotated_image(root):
    content = json.loads((root / "labels.json").read_text())
    content["images"].append({"id": 9, "file_name": "c.png", "width": None, "height": None})
    save_image(make_image(0, 16, 16), root / "data/c.png")
    (root / "labels.json").write_text(json.dumps(content))
    return root


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Two images, each with the square of `SQUARE`."""
    return write_export(tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(make_tiny_config(), tmp_path_factory.mktemp("detection") / "run")


@pytest.fixture
def detect_calls(monkeypatch):
    """Mocks a detector that finds `SQUARE`, and records each call's image, options and seed."""
    calls = []

    def detect_square(encoder, image, masking, seed):
        calls.append((image, masking, seed))
        return [DetectedObject((2, 2, 8, 8), np.ones((8, 8), bool), 0.5, None, image.size[::-1])]

    monkeypatch.setattr(task, "detect_objects", detect_square)
    return calls


def test_score_matches_hand_computed_ap(export):
    # By score: a false positive, an exact match, and a match with IoU 5/8.
    results = [
        make_result(0, 0.9, [12, 12, 4, 4]),
        make_result(0, 0.8, [2, 2, 8, 8]),
        make_result(1, 0.7, [2, 2, 8, 5]),
    ]
    ap50, ap75 = 100 * 2 / 3, 100 * 51 / 101 / 2  # precision 1/2 at 51 of 101 recall levels
    ap = 0.3 * ap50 + 0.7 * ap75
    values = {"ap": ap, "ap50": ap50, "ap75": ap75, "ap_small": ap}
    values |= {"ar1": 15, "ar10": 65, "ar100": 65}
    expected = {f"{kind}_{k}": v for kind in ("box", "mask") for k, v in values.items()}
    assert score_content(results, export) == pytest.approx(expected | {"images": 2, "corloc": 50})


@pytest.mark.slow
def test_score_matches_pycocotools_on_real_annotations(shared, tmp_path):
    true = COCO(shared / "data/coco/annotations/instances_val2017.json")
    assert any(annotation["iscrowd"] for annotation in true.anns.values())
    rng = np.random.default_rng(0)
    results = []
    for annotation in true.anns.values():
        mask = np.roll(true.annToMask(annotation), rng.integers(-6, 7, 2), (0, 1))
        code = encode_mask(mask)
        entry = {"image_id": annotation["image_id"], "score": round(rng.random(), 1)}  # with ties
        results.append(entry | {"segmentation": code, "bbox": coco_mask.toBbox(code).tolist()})
    actual = score_content(results, shared / "data/coco", tmp_path)

    for annotation in true.anns.values():
        annotation["category_id"] = 1
    for prefix, iou_type, key in [("box", "bbox", "bbox"), ("mask", "segm", "segmentation")]:
        entries = [{k: r[k] for k in ("image_id", "score", key)} for r in results]
        detected = true.loadRes([entry | {"category_id": 1} for entry in entries])
        evaluator = COCOeval(true, detected, iou_type)
        evaluator.params.catIds = [1]
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
        values = [actual[f"{prefix}_{name}"] for name in STAT_NAMES]
        np.testing.assert_allclose(values, 100 * evaluator.stats[:9], rtol=1e-9)


def test_score_ignores_a_detection_inside_a_crowd(tmp_path):
    root = write_export(tmp_path, [make_square(2, 2, 8), make_square(10, 10, 6, iscrowd=1)])
    results = [make_result(i, 0.5, [2, 2, 8, 8]) for i in range(2)]
    scores = score_content([make_result(0, 0.9, [10, 10, 6, 6]), *results], root)
    assert (scores["box_ap"], scores["mask_ap"], scores["corloc"]) == pytest.approx((100, 100, 50))


def test_score_uses_the_box_and_area_of_the_annotation_file(tmp_path):
    root = write_export(tmp_path, [make_square(2, 2, 2, bbox=[2, 2, 8, 8], area=40**2)])
    scores = score_content([SQUARE, SQUARE | {"image_id": 1}], root)
    assert scores["box_ap_medium"] == pytest.approx(100) and "box_ap_small" not in scores
    assert not any(key.startswith("mask_") for key in scores)


def test_score_derives_boxes_from_segmentations(export):
    results = [make_result(i, 0.5, [2, 2, 8, 8]) | {"bbox": None} for i in range(2)]
    assert score_content(results, export)["box_ap"] == pytest.approx(100)


def test_score_gives_zero_without_detections(export):
    scores = score_content([], export)
    assert scores.pop("images") == 2 and "mask_ap50" in scores and set(scores.values()) == {0}


def test_score_does_not_count_void_pixels(tmp_path):
    root = write_voc(tmp_path)  # three objects of 10 x 36 under 4 void rows
    results = [make_result("v", 0.5, [x, 0, 10, 40], (40, 40)) for x in (10, 20, 30)]
    in_void = make_result("v.jpg", 0.9, [0, 0, 40, 4], (40, 40))
    scores = score_content([in_void, *results], root)
    assert scores["mask_ap"] == pytest.approx(100) and scores["box_ap50"] == pytest.approx(75)


def test_score_skips_detections_of_another_split_of_the_file(export):
    scores = score_content([SQUARE, SQUARE | {"image_id": 1}], export, split="val")
    assert scores["images"] == 1 and scores["box_ap"] == pytest.approx(100)


def make_dataset_file(*file_names, **image_fields):
    images = [{"id": i, "file_name": name, **image_fields} for i, name in enumerate(file_names)]
    return {"images": images, "annotations": [SQUARE]}


def test_score_matches_a_dataset_file_by_file_name(tmp_path):
    root = write_export(tmp_path)
    (root / "predicted.json").write_text(json.dumps(make_dataset_file("data/b.png", "data/a.png")))
    results = score_detection_file(root / "predicted.json", None, str(root), None, None)
    assert results.names == ["a.png", "b.png"]
    assert results.by_seed[0].per_image == [{"corloc": 0}, {"corloc": 100}]


@pytest.mark.parametrize(
    "content, message",
    [
        ({"boxes": []}, "has no list of detections"),
        ([3], "index 0 is invalid: it is 3"),
        ([SQUARE, SQUARE | {"image_id": 7}], "index 1 is invalid: its image_id 7 is not in"),
        ([SQUARE | {"score": None}], "its score is None"),
        ([SQUARE | {"score": np.nan}], "its score is nan"),
        ([SQUARE | {"bbox": [1, 2, 3]}], r"its bbox is \[1, 2, 3\]"),
        ([SQUARE | {"bbox": [5, 5, -1, 2]}], "its bbox is"),
        ([SQUARE | {"bbox": [0.1, 0.1, 0.5, 0.5]}], "normalized"),
        ([make_result(0, 1, [0, 0, 2, 2], (8, 8))], r"size \[8, 8\], expected \[16, 16\]"),
        ([make_result(0, 1, [0, 0, 2, 2]), SQUARE], "index 1 .* no segmentation, although"),
        (make_dataset_file("a.png", "x.png"), "does not list 1 .* b.png. It lists x.png"),
        (make_dataset_file("x/a.png", "y/a.png", "b.png"), "both x/a.png and y/a.png"),
        (make_dataset_file("a.png", "b.png", width=8, height=8), "8 x 8, expected 16 x 16"),
        (make_dataset_file("a.png", "b.png", id=0), "unique id"),
    ],
)
def test_score_names_the_cause_of_an_invalid_file(export, content, message):
    with pytest.raises(UserError, match=message):
        score_content(content, export)


def test_evaluate_leaves_out_unannotated_images(run, detect_calls, tmp_path):
    root = add_unannotated_image(write_export(tmp_path))
    scores = ocd.load(run).evaluate(data=root, metrics="detection")
    assert scores["unannotated_images"] == 1 and scores["mask_ap"] == pytest.approx(100)


def test_evaluate_detects_in_original_images_with_the_options(run, detect_calls, tmp_path):
    mask = np.zeros((60, 90), np.uint8)  # the cache stores 27 x 40, and the centre crop cuts it
    mask[2:10, 2:10], mask[30:40, 40:50] = 7, 9
    for index in range(3):
        save_image(make_image(index, 90, 60), tmp_path / f"images/{index}.png")
        save_image(Image.fromarray(mask), tmp_path / f"masks/{index}.png")
    options = {"images": 1, "seed": 4, "seeds": 2, "slots": 5, "resolution": 32, "refine": True}
    scores = ocd.load(run).evaluate(data=tmp_path, metrics="detection", **options)
    assert (scores["mask_ar100"], scores["corloc"]) == (50, 100)
    assert [
        (image.size, masking.slots, masking.resolution, masking.refine, seed)
        for image, masking, seed in detect_calls
    ] == [((90, 60), 5, 32, True, seed) for seed in (4, 5)]


def test_evaluate_shows_and_saves_detection_metrics(run, export, detect_calls, tmp_path, capsys):
    run = shutil.copytree(run, tmp_path / "run")
    command = ["evaluate", str(run), f"--data={export}", "--metrics=detection"]
    cli.main([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["box_ap50"] == pytest.approx(100)
    cli.main(command)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["AP50", "100.0", "100.0"] in rows and ["CorLoc", "100.0"] in rows
    assert next(run.glob("evaluations/*.csv")).read_text().startswith("image,seed,corloc\n")
    assert "mask_ap50" in ocd.compare(run).format_table()


def test_evaluate_equals_score_of_the_output_of_detect(run, tmp_path, capsys):
    model, root = ocd.load(run), tmp_path / "data"
    for index in range(2):
        image = make_image(index, 48, 32)
        largest = max(model.detect(image), key=lambda detected: detected.box_mask.sum())
        save_image(image, root / f"images/{index}.png")
        save_image(Image.fromarray(np.uint8(largest.mask)), root / f"masks/{index}.png")
    cli.main(["detect", str(run), str(root / "images"), f"--out={tmp_path / 'out'}"])
    capsys.readouterr()
    cli.main(["score", str(tmp_path / "out/annotations.json"), f"--data={root}", "--json"])
    scores = model.evaluate(data=root, metrics="detection")
    assert scores == json.loads(capsys.readouterr().out) and scores["mask_ap"] > 0
