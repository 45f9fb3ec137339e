"""Missing and truncated files in the cache are rebuilt."""

import dataclasses

import numpy as np
import pytest

from ocd import UserError
from ocd.data.builder import build_dataset
from ocd.data.feature_cache import FeatureCache, FrozenEncoder
from ocd.data.sources import synthetic
from ocd.data.views import Views

BUILDER = synthetic.make_builder("val", 5, 16)
ENCODER = FrozenEncoder("features", {}, (2, 3), np.dtype(np.uint8), lambda x: x[:, 8, :2])


def delete_file(path):
    path.unlink()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.fixture(params=["disk", "bucket"])
def cache_directory(request, tmp_path):
    return tmp_path if request.param == "disk" else request.getfixturevalue("bucket")


@pytest.mark.parametrize("damage", [delete_file, truncate_file])
@pytest.mark.parametrize("pattern", ["*-of-*", "features.json", "dataset_info.json"])
def test_build_repairs_a_damaged_file(cache_directory, tmp_path, monkeypatch, pattern, damage):
    damage(next(build_dataset(BUILDER, cache_directory).directory.glob(pattern)))
    monkeypatch.setenv("OCD_CACHE", str(tmp_path / "other_host"))
    views = Views(build_dataset(BUILDER, cache_directory), 16)
    np.testing.assert_array_equal(
        views.load_pixels(4), synthetic.generate_scene("val", 16, 4).image
    )


def test_build_rewrites_only_the_damaged_shard(tmp_path, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    builder = dataclasses.replace(BUILDER, shard_size=3)
    intact, damaged = sorted(build_dataset(builder, tmp_path).directory.glob("*-of-*"))
    inode = intact.stat().st_ino
    truncate_file(damaged)
    assert (
        build_dataset(builder, tmp_path).get_image_name(4) == "000004.png"
        and intact.stat().st_ino == inode
    )


@pytest.mark.parametrize("damage", [delete_file, truncate_file])
def test_cache_fill_repairs_a_damaged_shard(cache_directory, damage):
    cache = FeatureCache(views := Views(build_dataset(BUILDER, cache_directory), 16), ENCODER)
    damage(cache.fill_shards().get_path(0))
    with pytest.raises(UserError, match="Run the same command again"):
        cache.shards.read_entry(4)
    np.testing.assert_array_equal(cache.fill_shards().read_entry(4), views.load_pixels(4)[8, :2])
