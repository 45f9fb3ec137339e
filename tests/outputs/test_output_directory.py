"""`OutputDirectory`: the replacement rule, atomic writes, and the manifest."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ocd import UserError, storage
from ocd.outputs import directory as directory_module
from ocd.outputs.directory import OutputConflictError, OutputDirectory
from ocd.runtime import distributed


def write_output(directory, source, content, command="segment", overwrite=False, name="a.png"):
    outputs = OutputDirectory(directory, command, overwrite)
    outputs.reserve_names({name: source})
    outputs.write_file(name, content)


OPERATIONS = st.tuples(
    st.sampled_from(["segment", "edit", "user_write", "user_delete"]),
    st.sampled_from(["a.png", "sub/b.png"]),
    st.sampled_from(["first", "second"]),
    st.booleans(),
)


@given(st.lists(OPERATIONS, max_size=10))
def test_write_follows_the_replacement_rule(tmp_path_factory, operations):
    directory = tmp_path_factory.mktemp("outputs")
    (directory / "sub").mkdir()
    authors, contents = {}, {}
    for index, (actor, name, source, overwrite) in enumerate(operations):
        content = str(index).encode()
        if actor == "user_delete":
            (directory / name).unlink(missing_ok=True)
            authors.pop(name, None)
            contents.pop(name, None)
        elif actor == "user_write":
            (directory / name).write_bytes(content)
            authors[name], contents[name] = "user", content
        elif overwrite or authors.get(name) in (None, (actor, source)):
            write_output(directory, source, content, actor, overwrite, name)
            authors[name], contents[name] = (actor, source), content
        else:
            with pytest.raises(OutputConflictError, match="--overwrite"):
                OutputDirectory(directory, actor).reserve_names({name: source})
        paths = directory.rglob("*.png")
        assert {str(path.relative_to(directory)): path.read_bytes() for path in paths} == contents


def test_write_refuses_a_file_modified_after_reserve(tmp_path):
    write_output(tmp_path, "source", b"first")
    outputs = OutputDirectory(tmp_path, "segment")
    outputs.reserve_names({"a.png": "source"})
    (tmp_path / "a.png").write_bytes(b"corrected")
    with pytest.raises(OutputConflictError, match="was modified"):
        outputs.write_file("a.png", b"second")
    assert (tmp_path / "a.png").read_bytes() == b"corrected"


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_write_keeps_a_file_that_another_process_creates_last(
    tmp_path, monkeypatch, has_hard_links
):
    def refuse_link(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse_link)
    write_output(tmp_path, "source", b"content", name="b.png")
    assert (tmp_path / "b.png").read_bytes() == b"content"
    monkeypatch.setattr(
        storage, "sync_to_disk", lambda _: (tmp_path / "a.png").write_bytes(b"other")
    )
    with pytest.raises(OutputConflictError):
        write_output(tmp_path, "source", b"content")
    assert (tmp_path / "a.png").read_bytes() == b"other"


@pytest.mark.parametrize("is_published", [False, True])
def test_write_can_be_repeated_after_an_interruption(tmp_path, monkeypatch, is_published):
    write_output(tmp_path, "source", b"first")

    def raise_interrupt(*args, publish_file=storage.publish_file, **kwargs):
        if is_published:
            publish_file(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "publish_file", raise_interrupt)
        write_output(tmp_path, "source", b"second")
    assert (tmp_path / "a.png").read_bytes() == (b"second" if is_published else b"first")
    write_output(tmp_path, "source", b"third")
    assert (tmp_path / "a.png").read_bytes() == b"third"


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_overwrite_never_replaces_an_input(tmp_path, create_link):
    (tmp_path / "a.png").write_bytes(b"photo")
    create_link(tmp_path / "a.png", tmp_path / "alias.png")
    with pytest.raises(OutputConflictError, match="would replace the input"):
        write_output(tmp_path, tmp_path / "alias.png", b"mask", overwrite=True)


def test_reserve_refuses_a_dangling_link_and_a_directory(tmp_path):
    (tmp_path / "a.png").symlink_to(tmp_path / "unmounted/a.png")
    (tmp_path / "b.png").mkdir()
    with pytest.raises(OutputConflictError, match="symbolic link"):
        write_output(tmp_path, "source", b"mask")
    with pytest.raises(OutputConflictError, match="is a directory"):
        write_output(tmp_path, "source", b"mask", overwrite=True, name="b.png")


def test_output_directory_refuses_a_file_as_its_parent(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="is a file"):
        OutputDirectory(tmp_path / "file/out", "segment")


@given(st.binary(max_size=80), st.integers(0, 49))
def test_corrupt_manifest_refuses_and_recovers_with_overwrite(tmp_path_factory, garbage, length):
    write_output(directory := tmp_path_factory.mktemp("outputs"), "source", b"first")
    manifest_path = directory / ".ocd-manifest"
    manifest_path.write_bytes(garbage + manifest_path.read_bytes()[:length])
    with pytest.raises(OutputConflictError, match="no record"):
        write_output(directory, "source", b"second")
    write_output(directory, "source", b"second", overwrite=True)
    write_output(directory, "source", b"third")


def test_manifest_is_shared_by_hosts_and_survives_a_move(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(distributed, "get_process_index", lambda: 3)
        write_output(tmp_path / "out", "source", b"first")
    assert storage.list_directory(tmp_path / "out") == {".ocd-manifest.3", "a.png"}
    write_output(Path(shutil.move(tmp_path / "out", tmp_path / "moved")), "source", b"second")


def test_reserve_hashes_linearly_and_reads_no_input_of_a_new_output(tmp_path, monkeypatch):
    hashed_paths = []

    def hash_file(path, original=directory_module.hash_file):
        hashed_paths.append(path)
        return original(path)

    monkeypatch.setattr(directory_module, "hash_file", hash_file)
    sources = {f"{index}.png": tmp_path / f"{index}.jpg" for index in range(20)}
    for name, path in sources.items():
        path.write_text(name)
    for expected_hash_count in (0, 2 * len(sources)):
        hashed_paths.clear()
        outputs = OutputDirectory(tmp_path / "out", "segment")
        outputs.reserve_names(sources)
        assert len(hashed_paths) == expected_hash_count
        for name in sources:
            outputs.write_file(name, b"mask")
        assert len((tmp_path / "out/.ocd-manifest").read_text().splitlines()) == len(sources)


def test_reserve_removes_only_its_own_stale_temporary_files(tmp_path):
    for name in (".notes.tmp", f".{'a' * 32}.tmp"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    OutputDirectory(tmp_path, "edit").reserve_names({"a.png": "source"})
    assert storage.list_directory(tmp_path) == {".notes.tmp"}


def test_write_follows_the_replacement_rule_in_a_bucket(bucket):
    for name, content in [("a.png", b"first"), ("b.png", b"other"), ("a.png", b"second")]:
        write_output(bucket, "source", content, name=name)
    with pytest.raises(OutputConflictError, match="another input"):
        write_output(bucket, "other source", b"third")
    assert (bucket / "a.png").read_bytes() == b"second"
