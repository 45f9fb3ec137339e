"""`ocd evaluate` as a whole."""

import csv
import json
import shutil

import numpy as np
import pytest
from layouts import MASK, make_builder, make_movi_video, save_image, write_ffhq, write_kubric
from PIL import Image
from support import make_image, perturb_params, read_metrics, write_photos

import ocd
from ocd import metrics
from ocd.cli import main
from ocd.config.loading import load_preset
from ocd.data.builder import build_dataset
from ocd.data.datasets import override_data_config
from ocd.data.sources import synthetic
from ocd.evaluation import probes, properties, runner
from ocd.evaluation.image_quality import evaluator
from ocd.evaluation.published import get_published_scores
from ocd.evaluation.results import Results, SeedMetrics
from ocd.runtime.sharding import make_mesh
from ocd.scene import make_scene_from_slots


@pytest.fixture(autouse=True)
def short_work(monkeypatch):
    monkeypatch.setattr(probes, "STEPS", 40)
    monkeypatch.setattr(probes, "HIDDEN_SIZE", 8)
    monkeypatch.setattr("ocd.evaluation.image_quality.task.SAMPLE_COUNT", 9)


@pytest.fixture(scope="module")
def model(pixel_run, tmp_path_factory):
    """Its weights are jittered, so that rounding has no ties to break."""
    model = ocd.load(shutil.copytree(pixel_run, tmp_path_factory.mktemp("scored") / "run"))
    loaded = model._loader.loaded_method
    model._loader.loaded_method = loaded._replace(trainable=perturb_params(loaded.trainable))
    model.scene_encoder.params = model._loader.encoder_params = model._loader.loaded_method.params
    model.config.concepts.images = 20
    return model


def test_evaluate_matches_logged_validation_metrics(pixel_run):
    scores, logged = ocd.load(pixel_run).evaluate(), read_metrics(pixel_run)[-1]
    expected = {key[4:]: value for key, value in logged.items() if key.startswith("val/")}
    assert scores == pytest.approx(expected | {"images": 11}, rel=1e-12)


def test_evaluate_is_independent_of_batch_size_and_device_count(model, tiny_dinov2, monkeypatch):
    options = {"metrics": "segmentation,properties,reconstruction,generation", "steps": 2}
    options |= {"networks": "dinov2", "dinov2": tiny_dinov2}
    sharded = model.evaluate(**options, batch_size=8)
    monkeypatch.setattr(runner, "make_mesh", lambda: make_mesh(1))
    single_device = model.evaluate(**options, batch_size=6)
    assert sharded == pytest.approx(single_device, rel=2e-3, abs=1e-4)
    counts = {"composed": (11, 11), "single_slot": (33, 20), "sampled": (9, 20)}
    for kind, expected in counts.items():
        assert (single_device[f"{kind}_pictures"], single_device[f"{kind}_real_images"]) == expected
        assert single_device[f"{kind}_fd_dinov2"] > 0
    assert {"delta", "generated_codit_miou", "shuffled_probe_colour", "ssim"} < single_device.keys()
    assert not any(key.endswith(("fid", "kid", "lpips")) for key in single_device)


def test_reconstruction_metrics_match_generated_images(model, tiny_dinov2):
    scores = model.evaluate(
        metrics="reconstruction", networks="dinov2", dinov2=tiny_dinov2, steps=2
    )
    images = np.stack([synthetic.generate_scene("val", 16, index).image for index in range(11)])
    reconstructions = model.generate(model.encode(images), seed=range(11), steps=2)
    for name in ("mse", "psnr", "ssim"):
        expected = np.mean(list(map(getattr(metrics, name), images, reconstructions)))
        assert scores[name] == pytest.approx(expected, rel=2e-3, abs=1e-4)
    real, generated = (
        x["features"] for x in map(metrics.Dinov2(tiny_dinov2), (images, reconstructions))
    )
    assert scores["fd_dinov2"] == pytest.approx(metrics.frechet_distance(real, generated), rel=0.01)
    flat = np.mean(((images - images.mean((1, 2), keepdims=True)) / 255) ** 2)
    assert scores["mse_mean_colour"] == pytest.approx(flat)


def test_compose_scenes_uses_each_slot_once_from_distinct_images():
    scenes = [
        make_scene_from_slots(np.c_[[i] * 3, range(3)], np.zeros((3, 1)), (8, 8)) for i in range(5)
    ]
    mixed = np.stack([scene.slots for scene in evaluator.compose_scenes(scenes, seed=0)])
    assert all(len(set(row)) == 3 for row in mixed[..., 0]) and np.all(mixed[..., 1] == range(3))
    assert len(np.unique(mixed.reshape(-1, 2), axis=0)) == 15


def test_match_objects_pairs_slots_with_labels_and_videos(tmp_path):
    dataset = build_dataset(make_builder(write_kubric(tmp_path / "data"), "val"), tmp_path)

    def make_outputs(index):  # two slots for three objects, which lie on objects 3 and 2
        truth = np.roll(MASK, index % 2, axis=1)
        attention = np.stack([truth != 2, truth == 2]) * 1.0
        attention[:, :4, truth[0] == 1] = [[[0]], [[1]]]  # object 1 is cut in two
        return index, {"attention": attention, "slots": np.array([[3], [2]])}

    matches = properties.match_objects(dataset, map(make_outputs, range(6)), 8)
    assert (
        matches["groups"].tolist() == list("222233334444") and matches["object_count"].sum() == 18
    )
    assert matches["slots"].ravel().tolist() == [2, 3] * 6
    expected = np.concatenate([np.tile(make_movi_video(n)["category"][1:], 2) for n in (2, 3, 4)])
    np.testing.assert_array_equal(matches["category"], expected)


def test_evaluate_saves_mean_and_std_over_seeds(feature_run, tmp_path, capsys):
    run = shutil.copytree(feature_run, tmp_path / "run", ignore=shutil.ignore_patterns("evalu*"))
    assert main(["evaluate", str(run), "--seed=3", "--seeds=2", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    (path,) = run.glob("evaluations/*.json")
    saved = json.loads(path.read_text())
    assert (saved["seeds"], saved["images"], saved["scores"]) == ([3, 4], 5, scores)
    assert saved["protocol"] | {"score_size": 64, "official_images": None} == saved["protocol"]
    csv_records = list(csv.DictReader(path.with_suffix(".csv").open()))
    assert [row["image"] for row in csv_records] == 2 * [f"{i}.jpg" for i in range(8, 13)]
    means = np.reshape([float(row["mbo_instance"]) for row in csv_records], (2, 5)).mean(axis=1)
    assert scores["mbo_instance"] == pytest.approx(means.mean())
    assert scores["mbo_instance_std"] == pytest.approx(abs(means[0] - means[1]) / 2**0.5)
    assert scores["mbo_instance_std"] > 0
    assert ocd.load(run).evaluate(seed=4, out=path.parent)["mbo_instance"] == pytest.approx(
        means[1]
    )
    assert len(list(run.glob("evaluations/*.json"))) == 2


def test_evaluate_scores_all_of_a_new_directory_and_escapes_csv_names(model, tmp_path):
    for index, name in enumerate(["=1+1", "b", "c"]):
        save_image(make_image(index, 8, 8), tmp_path / f"photos/{name}.jpg")
        save_image(Image.fromarray(MASK * (index > 0)), tmp_path / f"truth/{name}.png")
    scores = model.evaluate(
        data=tmp_path / "photos", masks=tmp_path / "truth", out=tmp_path / "out"
    )
    assert scores["images"] == 3 and "mbo_class" not in scores
    first = next(csv.DictReader(next(tmp_path.glob("out/*.csv")).open()))
    assert (first["image"], first["mbo_instance"], first["fg_ari"]) == ("./=1+1.jpg", "", "100.0")


def test_choose_data_keeps_ffhq_split_only_for_ffhq_layout(tmp_path):
    data = load_preset("codit_ffhq")[1].data
    for root, name in [
        (write_ffhq(tmp_path / "a"), "ffhq"),
        (write_photos(tmp_path / "b", 2), "auto"),
    ]:
        assert override_data_config(data, None, root, None).name == name


def test_table_shows_published_metrics_only_for_their_protocol():
    seed_metrics = SeedMetrics([{"fg_ari": 1.0, "ari": 2.0}], {"kid": 0.002, "fd_dinov2": 5.0})
    protocol = {"dataset": "coco", "split": "val", "paper": "coda_coco"}
    published = get_published_scores("coda_coco", "coco", "val", "grouped", 256)
    table = Results(protocol, ["a"], {0: seed_metrics}, published).format_table().splitlines()
    cells = {line[:18].strip(): line[18:].split() for line in table}
    assert (cells["FG-ARI"], cells["ARI"]) == (["1.0", "47.5"], ["2.0"])
    assert (cells["KID x 1000"], cells["Fréchet, DINOv2"]) == (["2", "0.35"], ["5"])
    assert not get_published_scores("coda_coco", "voc", "val", "grouped", 256)
    assert not get_published_scores("coda_movi_c", "movi_e", "val", "coda", 256)
    assert "fid" not in get_published_scores("coda_coco", "coco", "val", "grouped", 512)
    for probe in ("coda", "grouped"):
        shown = "probe_box" in get_published_scores("coda_movi_c", "movi", "val", probe, 256)
        assert shown == (probe == "coda")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"metrics": "generation", "networks": "none"}, "neither is available"),
        ({"metrics": "reconstruction", "inception_weights": __file__}, "metrics extra|not a copy"),
        ({"metrics": "properties", "data": "coco"}, "coco dataset has no properties"),
        ({"split": "all"}, "for a directory of images, all"),
        ({"seeds": 0}, "seeds is 0"),
        ({"probe": "linear"}, "grouped or coda"),
    ],
)
def test_evaluate_rejects_invalid_options_before_building_data(
    model, coco, empty_cache, options, message
):
    with pytest.raises(ocd.UserError, match=message):
        model.evaluate(**options | ({"data": coco} if "data" in options else {}))
    assert not empty_cache.exists()
