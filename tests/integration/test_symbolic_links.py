"""A path with `..` after a symbolic link names the file that the operating system would open."""

import os
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from logged_runs import write_logged_run
from mock_detection import read_annotations, run_detect
from PIL import Image
from support import ROOT, make_image, write_photos

import ocd
from ocd.cli import main
from ocd.outputs.video_naming import assign_video_names
from ocd.storage import normalize_path


def write_link(root):
    """Afterwards `link/..` is `real`, and not `root`."""
    (root / "real/target").mkdir(parents=True)
    (root / "link").symlink_to("real/target")
    (root / "real/target/link").symlink_to(root)
    return root


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_link(tmp_path)


@given(st.lists(st.sampled_from(["link", "real", "target", "..", ".."]), max_size=6))
def test_normalize_path_names_the_same_file(tmp_path_factory, parts):
    path = write_link(tmp_path_factory.mktemp("links")).joinpath("link", *parts)
    assume(path.exists())
    assert os.path.samefile(normalize_path(path), path)
    assert ".." not in normalize_path(path).parts


def test_normalize_path_keeps_the_name_of_a_link(root):
    assert normalize_path(Path("real/../link")) == root / "link"


def test_segment_reads_the_image_beside_the_link_target(root):
    make_image(0, 64, 64).save("a.png")
    make_image(1, 40, 30).save("real/a.png")
    assert main(["segment", f"{ROOT}/tests/stored_runs/export_1", "link/../a.png", "--out=o"]) == 0
    assert Image.open("o/masks/a.png").size == (40, 30)


def test_detect_reads_the_directory_beside_the_link_target(root, monkeypatch):
    write_photos(root / "photos", 2)
    write_photos(root / "real/photos", 1)
    assert run_detect(monkeypatch, "link/../photos", "--out=found") == 0
    images = read_annotations(root / "found")["images"]
    assert [image["file_name"] for image in images] == ["00.jpg"]


def test_video_names_refer_to_the_frames_beside_the_link_target(root):
    write_photos(root / "frames", 2)
    write_photos(root / "real/frames", 2)
    assert assign_video_names([Path("link/../frames")])["frames"].path == root / "real/frames"


def test_compare_reads_the_run_beside_the_link_target(root):
    write_logged_run(root / "run", 30)
    write_logged_run(root / "real/run", 34)
    assert ocd.compare("link/../run").to_dict() == ocd.compare("real/run").to_dict()
