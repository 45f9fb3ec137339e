"""No image that a model was trained on is scored as held out."""

import contextlib
import csv
import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import MASK, make_builder, save_image, write_coco_subset
from PIL import Image
from support import make_image, make_tiny_config, read_metrics

import ocd
from ocd import UserError
from ocd.checkpoints.files import CHECKSUMS, ORIGIN, compute_checksum
from ocd.checkpoints.loader import ModelLoader
from ocd.cli import main
from ocd.evaluation.request import EvaluationRequest
from ocd.evaluation.runner import EvaluationRunner

IMAGE_SIZE = 40  # larger than what the cache stores
ORIENTATION_TAG = 0x0112


def write_image(root, name, seed, **metadata):
    """The seed is in the first pixel, so that the tests identify images without ocd's hash."""
    image = make_image(seed, IMAGE_SIZE, IMAGE_SIZE)
    image.putpixel((0, 0), (seed, 0, 0))
    save_image(Image.fromarray(MASK).resize(image.size, 0), root / "masks" / name)
    (root / "images" / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(root / "images" / name, **metadata)


def read_seed(path):
    with Image.open(path) as image:
        return image.getpixel((0, 0))[0]


def rename_image_path(root, old_name, new_name):
    for tree in ("images", "masks"):
        (root / tree / new_name).parent.mkdir(parents=True, exist_ok=True)
        (root / tree / old_name).rename(root / tree / new_name)


def write_dataset(root):
    """Nine subdirectories: a tenth changes the split from by image to by subdirectory."""
    for seed in range(18):
        write_image(root, f"{seed // 2}/{seed}.png", seed)
    return root


def make_config(root, **changes):
    config = make_tiny_config()
    config.update(steps=0, eval_every=0, batch_size=4)
    config.update(changes)
    config.data.update(name="auto", dir=str(root), held_out=0.3, min_crop=0.6)
    return config


def find_split(root, split):
    return make_builder(root, split, size=16, held_out=0.3)


def list_scored_seeds(model, root, **options):
    data = EvaluationRunner(ModelLoader(model), EvaluationRequest(**options)).data
    return [
        read_seed(root / "images" / data.dataset.get_image_name(index)) for index in data.indices
    ]


def remove_record(run, fingerprint=None):
    """Rewrites the checkpoint as ocd 0.2 stored it."""
    (checkpoint,) = run.glob("checkpoints/*")
    origin = json.loads((checkpoint / ORIGIN).read_text())
    origin["data"] = fingerprint or origin["data"]["fingerprint"]
    (checkpoint / ORIGIN).write_text(json.dumps(origin))
    checksums = json.loads((checkpoint / CHECKSUMS).read_text())
    checksums[ORIGIN] = compute_checksum(checkpoint / ORIGIN)
    (checkpoint / CHECKSUMS).write_text(json.dumps(checksums))


@pytest.fixture(scope="module")
def original_root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("held_out_data"))


@pytest.fixture(scope="module")
def training_seeds(original_root):
    return set(map(read_seed, find_split(original_root, "train").files))


def train_without_steps(config, run):
    """The training step is not compiled, to save time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ocd.training.run.compile_steps", lambda *_: {})
        patch.setattr("ocd.training.trainer._run_training_loop", lambda *_: 0)
        patch.setattr("ocd.training.trainer.Monitor", lambda *_: contextlib.nullcontext())
        ocd.train(config, run)


@pytest.fixture(scope="module")
def original_run(original_root, tmp_path_factory):
    """It has the checkpoint of step 0."""
    train_without_steps(make_config(original_root), run := tmp_path_factory.mktemp("held_out_run"))
    return run


@pytest.fixture
def root(original_root, tmp_path):
    return shutil.copytree(original_root, tmp_path / "data")


@pytest.fixture
def run(original_run, root, tmp_path):
    """A copy of the run whose own data is `root`."""
    run = shutil.copytree(original_run, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["data"]["dir"] = str(root)
    (run / "config.json").write_text(json.dumps(config))
    return run


@pytest.fixture
def run_without_record(run):
    remove_record(run)
    return run


OPERATIONS = ["add", "rename", "rename_directory", "copy", "copy_with_metadata"]


@settings(max_examples=20)
@given(
    edits=st.lists(
        st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 17), st.integers(0, 14)),
        min_size=1,
        max_size=12,
    ),
    split=st.sampled_from([None, "val", "all"]),
    separate_masks=st.booleans(),
)
def test_evaluate_scores_no_training_image_after_random_edits(
    original_run, original_root, training_seeds, edits, split, separate_masks
):
    with tempfile.TemporaryDirectory() as directory:
        root = shutil.copytree(original_root, Path(directory, "data"))
        for number, (operation, index, target_directory) in enumerate(edits):
            source = sorted(root.glob("images/*/*.png"))[index]
            name, new_name = (
                source.relative_to(root / "images"),
                f"{target_directory}/n{number}.png",
            )
            if operation == "add":
                write_image(root, new_name, 100 + number)
            elif operation == "rename":
                rename_image_path(root, name, new_name)
            elif operation == "rename_directory":
                rename_image_path(root, name.parent, f"renamed{number}")
            elif operation == "copy":
                write_image(root, new_name, read_seed(source))
            else:
                (exif := Image.Exif())[ORIENTATION_TAG] = 1 + number % 8
                write_image(root, new_name, read_seed(source), exif=exif, compress_level=0)
        data = root / "images" if separate_masks else root
        masks = root / "masks" if separate_masks else None
        builder = make_builder(data, split or "all", held_out=0.3, masks=str(masks or ""))
        expected = [seed for seed in map(read_seed, builder.files) if seed not in training_seeds]
        options = {"data": data, "masks": masks, "split": split}
        if expected:
            assert list_scored_seeds(original_run, root, **options) == expected
        else:
            with pytest.raises(UserError, match="none is held out"):
                list_scored_seeds(original_run, root, **options)


def test_evaluate_reports_the_excluded_count(run, root, training_seeds, capsys):
    for seed in (18, 19):
        write_image(root, f"9/{seed}.png", seed)
    assert main(["evaluate", str(run)]) == 0
    rows = csv.DictReader(next(run.glob("evaluations/*.csv")).read_text().splitlines())
    scored = {read_seed(root / "images" / row["image"]) for row in rows}
    assert scored == set(range(20)) - training_seeds
    assert f"\n{len(training_seeds)} more excluded" in capsys.readouterr().out
    saved = json.loads(next(run.glob("evaluations/*.json")).read_text())
    assert saved["scores"]["excluded_images"] == len(training_seeds)
    assert saved["protocol"]["held_out"] is True


def test_evaluate_scores_the_training_split_on_request(run, root, training_seeds):
    assert set(list_scored_seeds(run, root, split="train")) == training_seeds


def test_evaluate_excludes_a_training_image_from_another_dataset(run, root, coco, tmp_path):
    other = shutil.copytree(coco, tmp_path / "coco")
    annotations = json.loads((path := other / "annotations/instances_val2017.json").read_text())
    entry = {"id": 99, "file_name": "copy.png", "width": IMAGE_SIZE, "height": IMAGE_SIZE}
    path.write_text(json.dumps(annotations | {"images": [entry, *annotations["images"]]}))
    shutil.copy(find_split(root, "train").files[0], other / "val2017/copy.png")
    assert EvaluationRunner(
        ModelLoader(run), EvaluationRequest(data=other)
    ).data.indices.tolist() == [
        1,
        2,
        3,
        4,
        5,
    ]


@pytest.mark.parametrize("split", [None, "valid"])
def test_evaluate_excludes_a_training_image_from_a_tool_export(run, root, tmp_path, split):
    directory, names = tmp_path / "roboflow/valid", ["a.png", "b.png", "c.png"]
    sizes = {"width": IMAGE_SIZE, "height": IMAGE_SIZE}
    write_coco_subset(directory / "_annotations.coco.json", directory, names, **sizes)
    sources = *find_split(root, "val").files[:2], find_split(root, "train").files[0]
    for source, name in zip(sources, names, strict=True):
        shutil.copy(source, directory / name)
    runner = EvaluationRunner(
        ModelLoader(run), EvaluationRequest(data=directory.parent, split=split)
    )
    assert runner.data.indices.tolist() == [0, 1]


def test_export_keeps_the_record(run, root, training_seeds, tmp_path):
    ocd.load(run).export(tmp_path / "export")
    rename_image_path(root, "0", "renamed")
    scored = list_scored_seeds(tmp_path / "export", root, data=root)
    assert set(scored) == set(range(18)) - training_seeds


def test_run_without_record_evaluates_its_unchanged_directory(
    run_without_record, root, training_seeds
):
    assert set(list_scored_seeds(run_without_record, root)) == set(range(18)) - training_seeds


def test_run_without_record_recovers_it_for_other_paths(run_without_record, root, training_seeds):
    scored = list_scored_seeds(run_without_record, root, data=root / "images", masks=root / "masks")
    assert set(scored) == set(range(18)) - training_seeds


@pytest.mark.parametrize("split", [None, "val"])
def test_run_without_record_refuses_its_changed_directory(run_without_record, root, split):
    write_image(root, "9/18.png", 18)
    with pytest.raises(UserError, match="no record of its training images.*--split=all"):
        list_scored_seeds(run_without_record, root, split=split)


def test_run_without_record_labels_a_whole_directory_as_unverified(run_without_record, root):
    write_image(root, "9/18.png", 18)
    results = ocd.load(run_without_record).run_evaluation(EvaluationRequest(split="all"))
    assert len(results.names) == 19 and results.protocol["held_out"] is None
    assert "Not verified as held out" in results.format_table()


@pytest.mark.slow
def test_run_without_record_gains_one_when_resumed(run_without_record, root, training_seeds):
    ocd.train(make_config(root, steps=1), run_without_record)
    rename_image_path(root, "0", "renamed")
    assert set(list_scored_seeds(run_without_record, root)) == set(range(18)) - training_seeds


@pytest.mark.slow
@pytest.mark.parametrize("has_record", [True, False])
def test_init_from_carries_over_the_training_images(
    run, root, training_seeds, tmp_path, has_record
):
    if not has_record:
        remove_record(run)
    other = tmp_path / "other"
    for seed in range(30):
        write_image(other, f"{seed}.png", seed)
    ocd.train(make_config(other, init_from=str(run)), tmp_path / "tuned")
    val_seeds = set(map(read_seed, find_split(other, "val").files))
    assert val_seeds & training_seeds
    assert set(list_scored_seeds(tmp_path / "tuned", other)) == val_seeds - training_seeds


@pytest.mark.slow
def test_validation_excludes_duplicates_of_training_images(root, tmp_path, log):
    val_files = find_split(root, "val").files
    shutil.copy(find_split(root, "train").files[0], val_files[0])
    ocd.train(make_config(root, eval_every=1), tmp_path / "run")
    assert re.findall(r"on (\d+) held-out images", log.text) == [str(len(val_files) - 1)]
    logged = read_metrics(tmp_path / "run")[0]["val/mbo_instance"]
    assert ocd.load(tmp_path / "run").evaluate()["mbo_instance"] == pytest.approx(logged)


@pytest.mark.slow
def test_validation_is_skipped_if_every_image_is_a_duplicate(root, tmp_path, log):
    for path in find_split(root, "val").files:
        shutil.copy(find_split(root, "train").files[0], path)
    ocd.train(make_config(root, eval_every=1), tmp_path / "run")
    assert "validation is skipped" in log.text
    assert "val/mbo_instance" not in read_metrics(tmp_path / "run")[0]


def move_into_split_directories(root):
    for tree in ("images", "masks"):
        for index in range(9):
            (root / tree / (split := "val" if index < 4 else "train")).mkdir(exist_ok=True)
            (root / tree / str(index)).rename(root / tree / split / str(index))


def test_run_without_record_refuses_its_directory_with_own_splits(run_without_record, root):
    for subset in ("train", "valid"):
        write_coco_subset(root / subset / "_annotations.coco.json", root / subset, ["a.png"])
    shutil.rmtree(root / "masks")
    with pytest.raises(UserError, match="no record of its training images"):
        list_scored_seeds(run_without_record, root)


def test_run_without_record_excludes_what_it_read_from_a_val_directory(run, root):
    move_into_split_directories(root)
    training_split = make_builder(root, "train", "folder", size=16, held_out=0.3)
    remove_record(run, training_split.compute_fingerprints()[0])
    expected = set(range(8)) - set(map(read_seed, training_split.files))
    assert 0 < len(expected) < 8 and set(list_scored_seeds(run, root)) == expected


@pytest.mark.parametrize("path", ["Labels/0/0.png", "images/a.mpo"])
def test_dataset_folder_refuses_misread_files_for_a_new_run(run, root, tmp_path, path):
    shutil.rmtree(root / "masks")
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(root / "images/0/0.png", root / path)
    (root / "images/0/1.png").rename(root / "images/0/renamed.png")
    (config := make_config(root)).data.name = "folder"
    with pytest.raises(UserError, match="data.name=auto"):
        EvaluationRunner(ModelLoader(run), EvaluationRequest(dataset="folder", split="all"))
    with pytest.raises(UserError, match="data.name=auto"):
        ocd.train(config, tmp_path / "new")


def test_dataset_folder_resumes_a_run_that_read_masks_as_photos(run, root):
    (root / "masks").rename(root / "Labels")
    training_split = make_builder(root, "train", "folder", size=16, held_out=0.3)
    assert any(path.is_relative_to(root / "Labels") for path in training_split.files)
    remove_record(run, training_split.compute_fingerprints()[0])
    (config := make_config(root)).data.name = "folder"
    train_without_steps(config, run)
