import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mock_detection import BLUE, GREEN, RED, read_annotations, run_detect, write_image
from playwright.sync_api import sync_playwright
from pycocotools.coco import COCO
from support import make_image, make_tiny_config, write_run

from ocd.cli import main
from ocd.outputs.directory import OutputDirectory

HTML_FILE_NAME = "<img src=x onerror=\"document.title='ran'\"><b>" + 30 * "long"
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(autouse=True)
def collection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(Path("photos/a.png"), (RED, (5, 5, 20, 20)), (BLUE, (40, 5, 10, 10)))
    write_image(Path("photos/b.png"), ((255, 100, 0), (1, 2, 30, 20)), (GREEN, (40, 25, 9, 9)))
    with monkeypatch.context() as patch:
        run_detect(patch, "photos", "--out=found")


def run_search(*flags, image="photos/a.png", at="10,10", directory="found"):
    return main(["search", directory, str(image), f"--at={at}", *flags])


def test_search_prints_ranked_list(capsys):
    assert run_search("--count=1") == 0
    _, line = capsys.readouterr().out.splitlines()
    assert line.split() == ["1", "0.931", "b.png", "1,2,30,20"]  # cos(atan(100 / 255))


def test_search_json_is_one_object_that_names_the_page(capsys):
    run_search("--json")
    report = json.loads(capsys.readouterr().out)
    assert report["query"] == {"bbox": [5, 5, 20, 20], "score": 0.9}
    assert [result["rank"] for result in report["results"]] == [1, 2, 3]
    assert report["results"][0]["id"] == 3 and Path(report["page"]).is_file()


def test_search_of_stored_object_does_not_import_jax():
    code = "import sys, ocd.cli; sys.exit(ocd.cli.main(sys.argv[1:]) or 'jax' in sys.modules)"
    command = [sys.executable, "-c", code, "search", "found", "photos/a.png", "--at=10,10"]
    subprocess.run(command, check=True)


def test_search_keeps_the_page_of_each_query():
    shutil.copy("photos/b.png", "a.png")
    assert (
        run_search()
        == run_search("--count=2")
        == run_search(at="45,10")
        == run_search(image="a.png")
        == 0
    )
    assert len(list(Path("found/searches").glob("*.html"))) == 3


def test_search_out_is_a_directory_or_a_file():
    assert run_search("--out=pages") == run_search("--out=page.html") == 0
    assert Path("page.html").read_text() == next(Path("pages").glob("*.html")).read_text()


def test_search_prints_results_if_default_page_cannot_be_written(monkeypatch, capsys):
    def refuse_write(*arguments):
        raise PermissionError("read-only")

    monkeypatch.setattr(OutputDirectory, "write_file", refuse_write)
    assert run_search("--json") == 0 and json.loads(capsys.readouterr().out)["page"] is None
    assert run_search("--out=pages") == 1


def test_search_escapes_control_characters_and_invalid_bytes(monkeypatch, capsys):
    write_image(Path("photos/\x1b[2J.png"), (RED, (5, 5, 20, 20)))
    query = write_image(Path(os.fsdecode(b"photos/caf\xe9.png")), (RED, (5, 5, 21, 20)))
    directory = os.fsdecode(b"found\xe9")
    run_detect(monkeypatch, "photos", "--out=found")
    shutil.move("found", directory)
    assert run_search(image=query, directory=directory) == 0
    assert r"'\x1b[2J.png'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options, message",
    [
        ({"at": "60,0"}, "at=60,0 is outside the 60 x 40 image"),
        ({"at": "28,10"}, "The nearest pixel of an object is 24,10"),
        ({"image": "missing.png"}, "missing.png does not exist"),
        ({"directory": "photos"}, "objects.parquet does not exist"),
    ],
)
def test_search_reports_invalid_argument(capsys, options, message):
    assert run_search(**options) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_search_loads_recorded_model_for_new_image(capsys):
    run = write_run(make_tiny_config(), Path("run").absolute())
    for name in ("query.png", "query.bmp"):  # equal pixels in different files
        make_image(0).save(name)
    assert main(["detect", str(run), "query.png", "--out=real", "--slots=4", "--seed=3"]) == 0
    mask = COCO("real/annotations.json").annToMask(read_annotations(Path("real"))["annotations"][0])
    y, x = np.argwhere(mask)[0]
    options = {"image": "query.bmp", "at": f"{x},{y}", "directory": "real"}
    capsys.readouterr()
    assert run_search("--json", **options) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["results"][0]["similarity"] == pytest.approx(1, abs=1e-5)

    shutil.move(run, "moved")
    assert run_search(**options) == 1 and "If it has moved, give --model" in capsys.readouterr().err
    assert run_search("--model=moved", **options) == 0
    config = make_tiny_config()
    config.slots.hidden = 4
    write_run(config, run)
    assert run_search(**options) == 1 and "has other weights" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_search_page_fits_viewport_and_escapes_names(monkeypatch):
    for index in range(2):
        write_image(Path(f"photos/{HTML_FILE_NAME}{index}.png"), (RED, (5, 5, 20, 9 + index)))
    run_detect(monkeypatch, "photos", "--out=found")
    assert run_search("--out=page.html", image=f"photos/{HTML_FILE_NAME}0.png") == 0

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        for width in (1280, 360):
            page = browser.new_page(viewport={"width": width, "height": 800})
            schemes = []
            page.on("request", lambda request, schemes=schemes: schemes.append(request.url[:5]))
            page.goto(Path("page.html").absolute().as_uri())
            assert page.title() == f"Search: {HTML_FILE_NAME}0.png · ocd"
            assert f"{HTML_FILE_NAME}1.png" in page.inner_text("#results")
            assert page.locator("#results img").count() == 5
            assert "objects" in page.inner_text("#categories section >> nth=0")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert min(page.evaluate("[...document.images].map(i => i.naturalWidth)")) > 0
            assert [scheme for scheme in schemes if scheme != "data:"] == ["file:"]
