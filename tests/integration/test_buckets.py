"""gs:// paths, against an emulator on the loopback."""

import dataclasses

import numpy as np
import pytest
from layouts import make_builder, write_clevrtex, write_kubric, write_voc
from support import load_trainable_params, make_tiny_config, read_metrics, write_coco, write_photos

import ocd
from ocd import UserError, storage
from ocd.data.builder import build_dataset
from ocd.data.feature_cache import FeatureCache, FrozenEncoder
from ocd.data.sources import synthetic
from ocd.data.views import Views
from ocd.training import lock


def upload_directory(source, target):
    for path in filter(lambda path: path.is_file(), source.rglob("*")):
        (target / path.relative_to(source).as_posix()).write_bytes(path.read_bytes())
    return target


@pytest.mark.parametrize(
    "write_dataset",
    [write_coco, write_voc, write_kubric, write_clevrtex, lambda p: write_photos(p, 4)],
)
def test_dataset_in_bucket_matches_local_dataset(records, bucket, tmp_path, write_dataset):
    local = write_dataset(tmp_path / "data")
    remote = upload_directory(local, bucket)
    np.testing.assert_equal(records(remote, "val"), records(local, "val"))
    assert (
        make_builder(remote, "val").compute_fingerprints()[0]
        == make_builder(local, "val").compute_fingerprints()[0]
    )


def test_feature_cache_in_bucket_is_reused_by_another_host(bucket, tmp_path, monkeypatch):
    builder = dataclasses.replace(synthetic.make_builder("val", 5, 16), shard_size=2)
    encoder = FrozenEncoder("features", {}, (2, 3), np.dtype(np.uint8), lambda x: x[:, 0, :2])
    FeatureCache(Views(build_dataset(builder, bucket), 16), encoder).fill_shards()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other host"))
    views = Views(build_dataset(dataclasses.replace(builder, make_example=None), bucket), 16)
    shards = FeatureCache(views, dataclasses.replace(encoder, encode=None)).fill_shards()
    np.testing.assert_array_equal(
        views.load_pixels(4), synthetic.generate_scene("val", 16, 4).image
    )
    np.testing.assert_array_equal(shards.read_entry(3), views.load_pixels(3)[0, :2])


def test_to_path_reports_missing_bucket(bucket):
    with pytest.raises(UserError, match="Cannot open the bucket of gs://absent/run"):
        storage.to_path("gs://absent/run")


@pytest.mark.slow
def test_train_in_bucket_resumes_after_incomplete_and_corrupt_checkpoints(
    bucket, pixel_run, monkeypatch
):
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_SECONDS", 0.05)
    config = make_tiny_config()
    config.update(checkpoint_every=1, eval_every=0)
    ocd.train(config, str(bucket))
    assert storage.list_directory(bucket / "checkpoints") == {"4", "5", "6"}
    (bucket / "checkpoints/6.incomplete").write_bytes(b"")
    (bucket / "checkpoints/5/origin/metadata").write_bytes(b"{")
    (bucket / ".lock").write_text("stale lock")
    assert ocd.load(str(bucket)).step == 4

    ocd.train(config, str(bucket))
    assert sorted(storage.list_directory(bucket / "checkpoints"))[3].startswith("damaged-5")
    assert [record["step"] for record in read_metrics(bucket)] == list(range(7))
    assert "Step 6 of 6" in (bucket / "report.html").read_text() and any(bucket.glob("events.*"))
    np.testing.assert_equal(load_trainable_params(str(bucket)), load_trainable_params(pixel_run))


def test_run_lock_in_bucket_rejects_second_trainer(bucket, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_SECONDS", 0.5)
    with lock.acquire_run_lock(bucket), pytest.raises(UserError, match="Another trainer"):
        ocd.train(make_tiny_config(), str(bucket))
    assert not storage.list_directory(bucket)


@pytest.fixture
def unreachable_bucket(bucket, monkeypatch):
    async def raise_connection_reset(*_, **__):
        raise ConnectionResetError

    monkeypatch.setattr(type(bucket.fs), "_call", raise_connection_reset)
    return bucket


def test_list_directory_propagates_connection_error(unreachable_bucket):
    with pytest.raises(ConnectionResetError):
        storage.list_directory(unreachable_bucket)


def test_is_transient_error_distinguishes_connection_from_permission_error(unreachable_bucket):
    with pytest.raises(UserError) as raised:
        storage.to_path(str(unreachable_bucket))
    assert storage.is_transient_error(raised.value)
    assert not storage.is_transient_error(PermissionError())


@pytest.mark.parametrize("content", [b"", b"a\r", b"a\n", b"a\r\n"])
def test_upload_keeps_final_line_break_bytes(bucket, content):
    storage.write_atomically(bucket / "file", content)
    assert (bucket / "file").read_bytes() == content
