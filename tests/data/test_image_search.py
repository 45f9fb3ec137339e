"""Symlink loops and unreadable directories."""

from pathlib import Path

import pytest
from support import make_tiny_config, write_photos, write_run

from ocd import UserError
from ocd.cli import main
from ocd.data.images import find_images


@pytest.fixture
def restricted_photos(tmp_path, monkeypatch):
    """Photos with one subdirectory that cannot be listed. Root would ignore real permissions."""
    list_directory = Path.iterdir

    def list_unless_private(directory):
        if directory.name == "private":
            raise PermissionError(13, "Permission denied", str(directory))
        return list_directory(directory)

    write_photos(tmp_path / "photos/private", 1)
    write_photos(tmp_path / "photos/public", 3)
    monkeypatch.setattr(Path, "iterdir", list_unless_private)
    return tmp_path / "photos"


def test_find_images_names_symlink_loops_and_continues(tmp_path, log):
    write_photos(tmp_path, 2)
    (tmp_path / "0-self").symlink_to(tmp_path / "0-self")
    (tmp_path / "0-parent").symlink_to(tmp_path)
    assert [path.name for path in find_images(tmp_path)] == ["00.jpg", "01.jpg"]
    assert "0-self: it is a symlink loop" in log.text
    assert "0-parent: it is a symlink loop" in log.text


def test_find_images_rejects_an_unreadable_root(restricted_photos):
    with pytest.raises(UserError, match="private: permission denied"):
        find_images(restricted_photos / "private")


def test_segment_names_an_unreadable_directory_and_finishes(restricted_photos, tmp_path, capsys):
    run = write_run(make_tiny_config(), tmp_path / "run")
    assert main(["segment", str(run), str(restricted_photos), f"--out={tmp_path}/out"]) == 1
    assert "photos/private" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/masks/public/*.png"))) == 3


def test_prepare_names_an_unreadable_directory_and_continues(
    restricted_photos, empty_cache, capsys
):
    flags = ["--config.data.name=folder", f"--config.data.dir={restricted_photos}"]
    assert main(["prepare", "--config=demo", *flags]) == 0
    log_text = capsys.readouterr().err
    assert "photos/private and any images" in log_text and "2 images in folder/train" in log_text
