import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, make_image, make_tiny_config, write_photos

import ocd
from ocd.cli import main
from ocd.config.loading import apply_override
from ocd.data.transforms import crop_mask_center
from ocd.outputs.naming import assign_output_names


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command


def list_files(directory):
    return sorted(
        str(path.relative_to(directory))
        for path in Path(directory).rglob("[!.]*")
        if path.is_file()
    )


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "ocd.main", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--config" in result.stdout and " jax" not in result.stderr


def test_main_module_trains_without_tensorflow_or_pytorch(tmp_path):
    keys = ["steps=1", "data.train_scenes=4", "data.val_scenes=2", "slots.iterations=1"]
    for package in ("torch", "tensorflow"):  # these shadow the installed ones
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError")
    command = [sys.executable, "-m", "ocd.main", f"--config={ROOT}/configs/demo.py"]
    command += [f"--config.{key}" for key in keys]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout == f"{tmp_path}/runs/demo/report.html\n", result.stderr[-2000:]
    assert "images/s" in result.stderr and ocd.load(tmp_path / "runs/demo").step == 1


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("train --config=demmo", "codit_voc, demo, dinosaur_coco"),
        ("train --config=coda_voc:nope", "Choose one of: baseline, ca,"),
        ("train --config=coda_demo:reg", "Choose one of: ca, ca_co, reg_ca,"),
        ("train --config=coda_voc --config.data.dir=empty", "is not PASCAL VOC 2012"),
        ("train --config=coda_movi_c --config.data.dir=empty", "has no frames"),
        ("train --config=coda_voc --config.registers.count=4", "registers.kind=learned"),
        ("train --config=coda_voc --config.registers.kind=learned", "how many"),
        ("train --config=coda_voc --config.latent=pixels", "latent=vae"),
        ("train --config=coda_voc --config.microbatches=32", "pairs for the contrastive term"),
        ("train --config=coda_demo --config.denoiser.finetune=false", "no pretrained weights"),
        ("train --config=demo --config.conditioning_dropout=0.1", "cross-attention"),
        ("train --config=demo:fast", "no variants"),
        ("train --config=demo --config.stesp=3", "Did you mean 'steps'"),
        ("train --config=demo --config.slots=3", "Did you mean 'slots.size'"),
        ("train --config=demo --config.steps=many", "takes a whole number"),
        ("train --config=demo --config.batch_size=6", "multiple of 4"),
        ("train --config=demo --config.microbatches=3", "multiple of 12"),
        ("train --config=demo --config.log_every=0", "must be above 0"),
        ("train --config=demo --config.slots.start=learnt", "gaussian, learned"),
        ("train --config=demo --config.denoiser.patch=5", "a DiT's denoiser.patch"),
        ("train --config=demo --config.latent=features", "frozen backbone"),
        ("train --config=demo --config.data.dir=empty", "reads no files"),
        ("train --config=demo --config.fsdp=3", "must divide the 4"),
        ("train --config=finetune --config.data.dir=empty", "--config.init_from=MODEL"),
        ("train --config=photos", "--config.data.dir=DIR"),
        ("train --config=photos --config.data.dir=absent", "absent does not exist"),
        ("prepare --config=photos --config.data.dir=empty", "no images in"),
        ("segment absent empty --out=out", "no images in"),
        ("segment absent nothing.jpg --out=out", "nothing.jpg does not exist"),
        ("evaluate empty", "not a run directory"),
        ("score absent --dataset=coco --data=empty", "absent is not a directory"),
        ("score empty --dataset=coco --data=empty", "instances_val2017.json is missing"),
        ("score empty --dataset=cocoa --data=empty", "no dataset 'cocoa'"),
    ],
)
def test_invalid_arguments_print_one_error_and_write_nothing(run, empty_cache, arguments, message):
    Path("empty").mkdir()
    status, stdout, stderr = run(*arguments.split())
    assert (status, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert message in stderr
    assert not empty_cache.exists() and list_files(".") == []


@pytest.mark.parametrize("body", ["pass", "import absent", "default_config().stesp = 1"])
def test_config_file_error_names_the_file(run, body):
    Path("my.py").write_text(f"from ocd.config import *\ndef get_config():\n    {body}\n")
    status, _, stderr = run("prepare", "--config=my.py")
    assert status == 1 and "my.py gave no config" in stderr


def test_override_converts_to_key_type():
    config = make_tiny_config()
    texts = {"steps": "5e5", "data.flip": "True", "data.dir": "007", "backbone.kernels": "3"}
    for key, text in (texts | {"optimizer.clip": "2"}).items():
        apply_override(config, key, text)
    assert (config.steps, config.data.flip, config.data.dir) == (500_000, True, "007")
    assert (config.backbone.kernels, config.optimizer.clip) == ((3,), 2.0)


def test_prepare_builds_the_datasets_and_the_caches(run, empty_cache, tiny_dinov2, photos):
    keys = f"data.dir={photos} backbone.source={tiny_dinov2} data.size=56 backbone.components=0"
    keys += " slots.init=random denoiser.patch=2"
    assert (
        run("prepare", "--config=photos:codit", *(f"--config.{key}" for key in keys.split()))[0]
        == 0
    )
    assert len(list(empty_cache.glob("datasets/*/dataset_info.json"))) == 2
    assert len(list(empty_cache.glob("encoded/*/000000.npy"))) == 2


def test_segment_writes_upright_masks_for_every_readable_image(run, pixel_run):
    Path("in/Sub földer").mkdir(parents=True)
    upright = make_image(0, 30, 50)
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("in/Sub földer/v1.2.PNG", exif=exif)
    upright.save("in/a.png")
    make_image(1, 500, 3).save("in/a.jpg")
    Path("in/broken.jpg").write_text("not an image")
    Path("in/._a.jpg").write_text("not an image")

    for _ in range(2):  # the second time, its own outputs lie among the inputs
        status, _, stderr = run("segment", pixel_run, "in", "--out=in/out")
        assert status == 1 and "broken.jpg" in stderr and "._a" not in stderr
        assert list_files("in/out/masks") == ["Sub földer/v1.2.png", "a.jpg.png", "a.png.png"]
    expected = ocd.load(pixel_run).encode(upright).labels
    with Image.open("in/out/masks/Sub földer/v1.2.png") as mask:
        assert mask.mode == "P"
        np.testing.assert_array_equal(mask, expected)
    with Image.open("in/out/overlays/a.jpg.jpg") as overlay:
        assert overlay.size == (500, 3)


def test_segment_does_not_overwrite_user_masks(run, pixel_run):
    write_photos(Path("data/images"), 1)
    write_photos(Path("data/masks"), 1)
    status, _, stderr = run("segment", pixel_run, "data/images", "--out=data")
    assert status == 1 and "did not write" in stderr
    assert list_files("data") == ["images/00.jpg", "masks/00.jpg"]


def test_segment_does_not_replace_output_of_another_image(run, pixel_run):
    write_photos(Path("p"), 1)
    make_image(5).save(write_photos(Path("q"), 1) / "00.jpg")
    assert run("segment", pixel_run, "p", "--out=out")[0] == 0
    assert "would replace the output of" in run("segment", pixel_run, "q", "--out=out")[2]
    assert run("segment", pixel_run, "p", "q", "--out=out")[0] == 0
    assert list_files("out/masks") == ["00.png", "p/00.jpg.png", "q/00.jpg.png"]


NAMES = ["a.jpg", "a.png", "A.jpg", "a.jpg.png", "a.jpg-1.png", "é.jpg", "e\u0301.jpg", "x/a.jpg"]


@given(st.sets(st.tuples(st.sampled_from(["p", "q", "p/x"]), st.sampled_from(NAMES)), min_size=1))
def test_output_names_are_unique(tmp_path_factory, inputs):
    root = tmp_path_factory.mktemp("inputs")
    paths = {root / directory / name for directory, name in inputs}
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    names = assign_output_names(
        [*sorted({root / directory for directory, _ in inputs}), min(paths)]
    )
    assert set(names) == paths
    assert len({name.lower().replace("e\u0301", "é") for name in names.values()}) == len(paths)
    assert not any(name.startswith(("/", "..")) for name in names.values())


def test_encode_command_matches_python_api(run, pixel_run):
    make_image(0).save("a.png")
    assert run("encode", pixel_run, "a.png", "--out=out", "--slots=5", "--seed=3")[0] == 0
    scene = ocd.load(pixel_run).encode("a.png", slots=5, seed=3)
    arrays = np.load("out/slots/a.npz")
    expected = {"slots": scene.slots, "masks": scene.attention, "size": [40, 60]}
    np.testing.assert_equal(dict(arrays), expected | {"present": 5 * [True]})


def test_evaluate_prints_one_json_object_or_a_table(run, feature_run):
    status, stdout, _ = run("evaluate", feature_run, "--json")
    scores = json.loads(stdout)
    assert (status, scores["images"]) == (0, 5)
    assert {"fg_ari", "mbo_instance", "miou_instance", "mbo_class", "miou_class"} < scores.keys()
    _, stdout, _ = run("evaluate", feature_run, "--split=train")
    assert stdout.startswith("8 images of coco/train") and "mBO, instance" in stdout


def test_score_is_equal_for_full_size_and_center_cropped_masks(run, coco):
    score = ["score", "masks", "--dataset=coco", f"--data={coco}", "--json"]
    Path("masks").mkdir()
    results = []
    for transform in (lambda mask: mask, lambda mask: crop_mask_center(mask, 512)):
        for index in range(8, 13):
            mask = np.zeros((40, 60), np.uint16)
            mask[5 : 20 + index, 12:30], mask[15:35, 25:45] = 300, 9
            Image.fromarray(transform(mask)).save(f"masks/{index}.png")
        results.append(json.loads(run(*score)[1]))
    assert results[0] == results[1]
    assert results[0]["images"] == 5 and results[0]["mbo_instance"] == 100

    Image.new("L", (30, 40)).save("masks/9.png")
    assert "9.png is 30 x 40" in run(*score)[2]
    Path("masks/9.png").unlink()
    assert "1 of the 5 images have no mask" in run(*score)[2]
