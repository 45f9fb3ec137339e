"""The files that each command writes: what it may replace, and what they must not contain."""

import base64
import io
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from support import (
    edit_json,
    load_trainable_params,
    make_coda_config,
    make_image,
    make_tiny_config,
    write_run,
)

import ocd
from ocd.cli import main
from ocd.evaluation.evaluator import Evaluation
from ocd.export import writer as export_module
from ocd.inference.concepts import Concepts
from ocd.training.monitor import Monitor

SECRET = "home address"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models with different weights, by their name on the command line."""
    models = {}
    for name, hidden_size in [("model", 8), ("other_model", 4)]:
        config = make_tiny_config()
        config.sampling.steps = 2
        config.slots.hidden = hidden_size
        run_directory = write_run(config, tmp_path_factory.mktemp(name))
        slots = np.random.default_rng(0).standard_normal((30, 8), np.float32)
        Concepts(np.array(0), slots, slots, np.arange(30) % 3).write_file(run_directory)
        models[name] = ocd.load(run_directory)
    return models


@pytest.fixture
def run_command(models, tmp_path, monkeypatch, capsys):
    """Runs a command beside a.jpg, b.jpg and c.jpg. Returns its error message, or ""."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ocd, "load", lambda name, *_, **__: models[name])  # each compiles once
    for seed, name in enumerate("abc"):
        make_image(seed, 32, 32).save(f"{name}.jpg")

    def run_command(command_line):
        status = main(command_line.split())
        error_output = capsys.readouterr().err
        return error_output if status else ""

    return run_command


def read_files(directory="."):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {str(path): path.read_bytes() for path in paths}


def assert_refused(run_command, command_line, message="--overwrite"):
    files = read_files()
    assert message in run_command(command_line)
    assert read_files() == files


COMMANDS = {
    "segment model a.jpg --out=out": "out/masks/a.png",
    "encode model a.jpg --out=out": "out/slots/a.npz",
    "generate model a.jpg --out=out": "out/reconstructions/a.png",
    "generate model a.jpg --out=out --mode=slots": "out/slot_pictures/a-2.png",
    "generate model a.jpg b.jpg --out=out --mode=compose --count=2": "out/composed/000001.png",
    "generate model --out=out --count=2": "out/samples/000001.png",
    "edit model a.jpg --out=out/e.png --extract=background": "out/e.png",
    "export model --out=out": "out/README.md",
}


@pytest.mark.parametrize("command_line, output_name", COMMANDS.items())
def test_command_replaces_a_modified_output_only_with_overwrite(
    run_command, command_line, output_name
):
    for _ in range(2):
        assert run_command(command_line) == ""
    expected = Path(output_name).read_bytes()
    Path(output_name).write_bytes(b"corrected")
    assert_refused(run_command, command_line, "was modified")
    assert run_command(f"{command_line} --overwrite") == ""
    assert Path(output_name).read_bytes() == expected
    assert not any(str(Path.cwd()).encode() in content for content in read_files().values())


def test_segment_keeps_a_file_that_it_never_wrote(run_command):
    assert run_command("segment model a.jpg --out=out") == ""
    Path("out/masks/b.png").write_bytes(b"created by the user")
    assert_refused(run_command, "segment model c.jpg b.jpg --out=out", "no record")


def test_segment_identifies_an_input_by_content(run_command):
    assert run_command("segment model a.jpg --out=out") == ""
    Path("moved").mkdir()
    shutil.move("a.jpg", "moved")
    shutil.copy("b.jpg", "a.jpg")
    assert_refused(run_command, "segment model a.jpg --out=out", "another input")
    mask = Path("out/masks/a.png").read_bytes()
    assert run_command("segment other_model moved --out=out --slots=2") == ""
    assert Path("out/masks/a.png").read_bytes() != mask


@pytest.mark.parametrize("marker", ['{"a": "/home/alice/a.jpg"}', '{"a": ', "[1]"])
def test_segment_upgrades_a_directory_with_an_old_or_corrupt_marker(run_command, marker):
    Path("out/masks").mkdir(parents=True)
    Path("out/masks/.ocd-output").write_text(marker)
    Path("out/masks/a.png").write_bytes(b"possibly corrected")
    assert_refused(run_command, "segment model a.jpg --out=out")
    for arguments in ("b.jpg", "a.jpg --overwrite", "a.jpg b.jpg"):
        assert run_command(f"segment model {arguments} --out=out") == ""
    assert Path("out/masks/.ocd-output").read_text() == ""


@pytest.mark.slow
def test_segment_leaves_no_partial_file_after_sigterm(run_command, models):
    code = """if True:
        import os, signal, sys
        from PIL import Image, JpegImagePlugin
        from ocd.cli import main
        Image.SAVE["JPEG"] = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        main(sys.argv[1:])
    """
    command = [sys.executable, "-c", code, "segment", models["model"].run, "a.jpg", "--out=out"]
    assert subprocess.run(command).returncode == -signal.SIGTERM
    assert list(map(str, Path("out").glob("*/a.*"))) == ["out/masks/a.png"]
    assert run_command("segment model a.jpg --out=out --seed=1") == ""


def test_edit_keeps_another_photo_and_its_inputs(run_command):
    edit = "edit model a.jpg --background=c.jpg"
    assert_refused(run_command, f"{edit} --out=b.jpg")
    for name in ("a.jpg", "c.jpg"):
        assert_refused(run_command, f"{edit} --out={name} --overwrite", "would replace the input")


def test_edit_replaces_only_an_edit_of_the_same_image(run_command):
    for flags in ("--extract=background", "--background=b.jpg"):
        assert run_command(f"edit model a.jpg --out=e.png {flags}") == ""
    assert_refused(run_command, "edit model b.jpg --out=e.png --extract=background")


def test_edit_does_not_hide_its_directory_from_image_discovery(run_command):
    Path("album").mkdir()
    shutil.move("b.jpg", "album")
    assert run_command("edit model a.jpg --out=album/e.png --extract=background") == ""
    assert Path("album/b.jpg") in ocd.find_images(Path())


@pytest.mark.parametrize(
    "arguments",
    [
        "model a.jpg c.jpg",
        "model a.jpg b.jpg --seed=1",
        "model a.jpg b.jpg --variation=1",
        "model a.jpg b.jpg --steps=3",
        "other_model a.jpg b.jpg",
    ],
)
def test_compose_keeps_the_results_of_other_inputs(run_command, arguments):
    flags = "--out=out --mode=compose --count=2"
    assert run_command(f"generate model a.jpg b.jpg {flags}") == ""
    assert_refused(run_command, f"generate {arguments} {flags}")


def test_sample_extends_its_results_and_keeps_another_models(run_command):
    for flags in ("--count=2", "--count=2 --seed=1"):
        assert run_command(f"generate model --out=out {flags}") == ""
    assert len(list(Path("out/samples").glob("*.png"))) == 3
    assert_refused(run_command, "generate other_model --out=out --count=1")
    assert_refused(run_command, "generate model --out=out --count=1 --data=.")


@pytest.mark.parametrize("mode", ["compose", "sample", "reconstruct"])
def test_variation_changes_the_noise_and_keeps_the_scene(run_command, models, mode):
    model = models["model"]
    scenes = [model.encode(name, seed=4) for name in ("a.jpg", "b.jpg")]
    arguments, output_name, scene = {
        "compose": ("a.jpg b.jpg --count=1", "composed/000004.png", ocd.mix(scenes, 4)),
        "sample": ("--count=1", "samples/000004.png", model.sample_scene(4)),
        "reconstruct": ("a.jpg", "reconstructions/a.png", scenes[0]),
    }[mode]
    assert not run_command(
        f"generate model {arguments} --mode={mode} --seed=4 --variation=3 --out=o"
    )
    with Image.open(Path("o", output_name)) as image:
        scene = replace(scene, size=image.size)
        np.testing.assert_array_equal(image, model.generate(scene, seed=7))
        assert not np.array_equal(image, model.generate(scene, seed=4))


def test_score_saves_other_masks_beside_earlier_results(run_command, coco):
    Path("masks").mkdir()
    for mask_width, expected_count in [(20, 1), (20, 1), (30, 2), (20, 2)]:
        for index in range(8, 13):
            mask = np.tile(np.arange(60) < mask_width, (40, 1)).astype(np.uint8)
            Image.fromarray(mask).save(f"masks/{index}.png")
        earlier_files = {str(path): path.read_bytes() for path in Path("out").glob("[!.]*")}
        assert run_command(f"score masks --dataset=coco --data={coco} --size=64 --out=out") == ""
        assert len(list(Path("out").glob("*.json"))) == expected_count
        assert earlier_files.items() <= read_files("out").items()


def test_evaluate_checks_the_output_directory_before_loading_the_model(run_command):
    assert_refused(run_command, "evaluate missing_model --out=a.jpg", "a.jpg is a file")


def test_concurrent_exports_do_not_both_succeed(models, tmp_path, monkeypatch):
    barrier = threading.Barrier(2)

    def wait_at_barrier(*args, original=export_module._collect_tensors):
        tensors = original(*args)
        barrier.wait(timeout=120)
        return tensors

    monkeypatch.setattr(export_module, "_collect_tensors", wait_at_barrier)
    with ThreadPoolExecutor(2) as pool:
        futures = {model: pool.submit(model.export, tmp_path) for model in models.values()}
    (winner,) = (model for model, future in futures.items() if not future.exception())
    assert any(isinstance(future.exception(), ocd.UserError) for future in futures.values())
    np.testing.assert_equal(load_trainable_params(tmp_path), load_trainable_params(winner.run))


def test_export_with_overwrite_removes_the_other_models_files(run_command):
    assert run_command("export model --out=out") == ""
    assert_refused(run_command, "export other_model --out=out")
    Path("out/config.yaml").write_text("of another model")
    Path("out/notes.txt").write_text("the user's")
    assert run_command("export other_model --out=out --overwrite") == ""
    assert json.loads(Path("out/config.json").read_text())["config"]["slots"]["hidden"] == 4
    assert Path("out/notes.txt").exists() and not Path("out/config.yaml").exists()


def test_export_resumes_after_an_interruption(run_command):
    assert run_command("export model --out=out") == ""
    expected = read_files("out")
    Path("out/.ocd-draft").mkdir()
    shutil.move("out/config.json", "out/.ocd-draft")
    assert run_command("export model --out=out") == ""
    assert read_files("out") == expected


def test_export_never_replaces_a_run_or_its_own_model(models, tmp_path, capsys):
    run_directory = shutil.copytree(models["model"].run, tmp_path / "run")
    models["model"].export(export_directory := tmp_path / "export")
    files = read_files(tmp_path)
    for directory, message in [(run_directory, "run directory"), (export_directory, "the input")]:
        assert main(["export", str(export_directory), f"--out={directory}", "--overwrite"]) == 1
        assert message in capsys.readouterr().err
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("is_under_home", [False, True])
def test_export_contains_no_absolute_path(
    tiny_base, tiny_dinov2, tmp_path, monkeypatch, is_under_home
):
    base = shutil.copytree(tiny_base, tmp_path / "alice/base")
    backbone = shutil.copytree(tiny_dinov2, tmp_path / "alice/backbone")
    for config_path in (base / "unet/config.json", backbone / "config.json"):
        edit_json(config_path, _name_or_path=str(config_path.parent))
    monkeypatch.setenv("HOME", str(tmp_path / ("alice" if is_under_home else "bob")))
    run_directory = write_run(
        make_coda_config(base, backbone, tmp_path / "alice"), tmp_path / "run"
    )
    ocd.load(run_directory).export(tmp_path / "out", merged_unet=True)
    assert [
        name for name, content in read_files(tmp_path / "out").items() if b"alice" in content
    ] == []
    config = ocd.load(tmp_path / "out").config
    assert config.base == ("~/base" if is_under_home else "./base")


def save_with_metadata(path):
    exif = Image.Exif()
    png_text = PngImagePlugin.PngInfo()
    exif[0x010E] = SECRET
    png_text.add_text("comment", SECRET)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    make_image(0, 32, 32).save(
        path, comment=SECRET, exif=exif, xmp=SECRET.encode(), icc_profile=profile, pnginfo=png_text
    )


def assert_no_metadata(content):
    with Image.open(io.BytesIO(content)) as image:
        image.load()
        assert not image.info.keys() & {"comment", "exif", "xmp", "icc_profile"}
    assert SECRET.encode() not in content


@pytest.mark.parametrize("input_name", ["photo.jpg", "photo.png"])
def test_output_images_contain_no_metadata(run_command, models, input_name):
    save_with_metadata(input_name)
    command_lines = ["segment --out=out", "generate --out=out", "generate --out=out --mode=slots"]
    for suffix in ("jpg", "png", "webp", "tif"):
        command_lines.append(f"edit --out=out/e.{suffix} --extract=background --keep")
    for command, flags in (line.split(maxsplit=1) for line in command_lines):
        assert run_command(f"{command} model {input_name} {flags}") == ""
    models["model"].overlay(input_name).save(f"out/python{Path(input_name).suffix}")
    for name, content in read_files("out").items():
        if "/." not in name:
            assert_no_metadata(content)


def test_training_outputs_contain_no_metadata_or_absolute_path(tmp_path):
    save_with_metadata(tmp_path / "photo.jpg")
    config = make_tiny_config()
    run_directory = tmp_path / "alice/run"
    config.update(base="/home/alice/base", init_from="gs://alice/runs/first")
    config.update(data={"dir": "/mnt/alice/photos", "masks": "../alice/masks"})
    with Image.open(tmp_path / "photo.jpg") as image:
        images = [("photo.jpg", {"image": image.copy()})]
    evaluation = Evaluation({}, {}, np.ones(1), images, None, [])
    with Monitor(run_directory, config, 0) as monitor:
        monitor.start_reporting({"loss": 1.0}, evaluation)
    assert [
        name for name, content in read_files(run_directory).items() if b"alice" in content
    ] == []
    page = (run_directory / "report.html").read_text()
    assert "./photos" in page and any(run_directory.glob("events.*"))
    (thumbnail,) = re.findall(r'base64,([^"]+)', page)
    assert_no_metadata(base64.b64decode(thumbnail))
