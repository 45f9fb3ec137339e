import dataclasses
import json
import operator
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as rle
from support import make_box_annotation, make_image, write_photos

from ocd import UserError
from ocd.config import default_config
from ocd.data import builder as builder_module
from ocd.data import feature_cache as cache_module
from ocd.data.builder import build_dataset, build_datasets
from ocd.data.datasets import find_builder
from ocd.data.feature_cache import FeatureCache, FrozenEncoder
from ocd.data.images import read_image, read_mask
from ocd.data.loader import iterate_batches, load_batch
from ocd.data.prefetch import map_with_prefetch
from ocd.data.scenes import COLOURS
from ocd.data.sources import coco as coco_dataset
from ocd.data.sources import folder, synthetic
from ocd.data.views import Views


def list_image_names(dataset):
    return [example["name"].decode() for example in dataset.records]


def test_scenes_have_two_to_five_shapes_that_can_touch_and_share_a_colour():
    scenes = [synthetic.generate_scene("val", 32, index) for index in range(200)]
    assert {len(scene.shapes) for scene in scenes} == {2, 3, 4, 5}
    touching_count = 0
    for scene in scenes:
        for number, shape in enumerate(scene.shapes, start=1):
            pixels = scene.image[scene.instances == number]
            assert len(pixels) > 10 and np.all(pixels == list(COLOURS.values())[shape.colour])
        left, right = scene.instances[:, :-1], scene.instances[:, 1:]
        same_colour = np.all(scene.image[:, :-1] == scene.image[:, 1:], axis=-1)
        touching_count += np.any(same_colour & (left != right))
    assert touching_count >= 10
    train = {synthetic.generate_scene("train", 32, index).image.tobytes() for index in range(200)}
    assert not train & {scene.image.tobytes() for scene in scenes}


def test_build_dataset_output_is_readable_by_tfds(tmp_path):
    dataset = build_dataset(
        dataclasses.replace(synthetic.make_builder("val", 5, 16), shard_size=2), tmp_path
    )
    source = tfds.builder_from_directory(dataset.directory).as_data_source("val")
    assert len(source) == 5
    np.testing.assert_array_equal(source[4]["image"], synthetic.generate_scene("val", 16, 4).image)


def test_build_dataset_keeps_finished_shards_after_interruption(tmp_path):
    builder = dataclasses.replace(synthetic.make_builder("val", 12, 16), shard_size=2)

    def make_example_or_fail(index):
        if index == 11:
            raise RuntimeError("interrupted")
        return builder.make_example(index)

    with pytest.raises(RuntimeError, match="interrupted"):
        build_dataset(dataclasses.replace(builder, make_example=make_example_or_fail), tmp_path)
    modification_times = {p.name: p.stat().st_mtime_ns for p in tmp_path.glob("datasets/*/*-of-*")}
    assert 0 < len(modification_times) < 6

    dataset = build_dataset(builder, tmp_path)
    assert list_image_names(dataset) == [f"{index:06}.png" for index in range(12)]
    assert modification_times == {
        name: (dataset.directory / name).stat().st_mtime_ns for name in modification_times
    }


def test_concurrent_builds_produce_one_complete_dataset(tmp_path):
    builder = dataclasses.replace(synthetic.make_builder("val", 40, 16), shard_size=3)
    datasets = list(
        map_with_prefetch(lambda _: build_dataset(builder, tmp_path), range(3), threads=3)
    )
    assert all(
        list_image_names(dataset) == [f"{i:06}.png" for i in range(40)] for dataset in datasets
    )
    assert (
        len(list(datasets[0].directory.iterdir())) == 2 * 14 + 2
    )  # shards, manifests, TFDS's files


def test_build_dataset_limits_shard_count(tmp_path, monkeypatch):
    monkeypatch.setattr(builder_module, "MAX_SHARDS", 4)
    dataset = build_dataset(
        dataclasses.replace(synthetic.make_builder("val", 21, 16), shard_size=2), tmp_path
    )
    assert (
        len(list(dataset.directory.glob("*-of-*"))) == 4
        and len(set(list_image_names(dataset))) == 21
    )


def test_build_dataset_rebuilds_modified_source(tmp_path):
    root = write_photos(tmp_path / "photos", 4)
    before = sorted(root.iterdir())
    first = build_dataset(folder.make_builder("train", root, 0.1, 64), tmp_path)
    assert (
        build_dataset(folder.make_builder("train", root, 0.1, 64), tmp_path).directory
        == first.directory
    )

    changed = root / list_image_names(first)[0]
    make_image(99).save(changed)
    second = build_dataset(folder.make_builder("train", root, 0.1, 64), tmp_path)
    assert read_image(second.records[0]["image"]).tobytes() == read_image(changed).tobytes()
    os.utime(changed, (1, 1))  # an edit need not change the size
    assert (
        build_dataset(folder.make_builder("train", root, 0.1, 64), tmp_path).directory
        != second.directory
    )
    assert sorted(root.iterdir()) == before


def test_build_datasets_error_names_every_unreadable_image(tmp_path):
    root = write_photos(tmp_path / "photos", 6)
    builders = {split: folder.make_builder(split, root, 0.1, 64) for split in ("train", "val")}
    broken = {*builders["train"].files[:2], builders["val"].files[0]}
    for path in broken:
        path.write_bytes(b"not an image")
    with pytest.raises(UserError) as caught:
        build_datasets(builders, tmp_path)
    assert {path for path in root.iterdir() if path.name in str(caught.value)} == broken


@given(st.integers(2, 300), st.floats(0, 1))
def test_choose_held_out_leaves_no_split_empty(count, fraction):
    assert len(set(folder.choose_held_out([Path(f"{i}.jpg") for i in range(count)], fraction))) == 2


def test_choose_held_out_is_stable_per_directory():
    flat = [Path(f"{index}.jpg") for index in range(2000)]
    held_out = folder.choose_held_out(flat, 0.1)
    assert 160 < sum(held_out) < 240
    assert folder.choose_held_out(flat[:500], 0.1) == held_out[:500]

    frames = [Path(f"{video}/{frame}.jpg") for video in range(30) for frame in range(5)]
    by_video = np.reshape(folder.choose_held_out(frames, 0.2), (30, 5))
    assert by_video.any() and np.all(by_video == by_video[:, :1])


def test_auto_distinguishes_coco_from_photos(coco, photos, tmp_path):
    shutil.copytree(coco / "annotations", tmp_path / "annotations")
    shutil.copytree(coco / "val2017", tmp_path / "images" / "val2017")
    data = default_config().data
    for root, name in [(coco, "coco"), (tmp_path, "coco"), (photos, "folder")]:
        data.dir = str(root)
        assert find_builder(data, "val").name == name
    data.dir = str(tmp_path)
    with pytest.raises(UserError, match="train2017 is missing"):
        find_builder(data, "train")


def write_edited_coco(coco, tmp_path, **changes):
    root = shutil.copytree(coco, tmp_path / "coco")
    path = root / "annotations" / "instances_val2017.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), encoding="utf-8-sig")
    return root


def test_official_coco_paints_later_over_earlier_and_drops_crowds(coco, tmp_path):
    corner = np.zeros((40, 60), np.uint8, order="F")
    corner[30:, 50:] = 1
    code = rle.encode(corner)
    annotations = [
        make_box_annotation(8, 0, 0, 20, 20, category=4),
        make_box_annotation(8, 0, 0, 60, 40, iscrowd=1),
        make_box_annotation(8, 10, 10, 30, 30, category=2),
        make_box_annotation(
            8, 0, 0, 0, 0, 9, segmentation={**code, "counts": code["counts"].decode()}
        ),
        make_box_annotation(8, 0, 0, 0, 0, 5, segmentation=[[1, 1, 9, 9]]),
    ]
    images = json.loads((coco / "annotations/instances_val2017.json").read_text())["images"]
    images = [image | {"coco_url": "http://images.cocodataset.org/val2017/"} for image in images]
    root = write_edited_coco(coco, tmp_path, annotations=annotations, images=images)
    records = build_dataset(
        coco_dataset.make_official_layout_builder("val", root), tmp_path
    ).records
    expected = 3 * corner
    expected[:20, :20], expected[10:30, 10:30] = 1, 2
    np.testing.assert_array_equal(read_mask(records[0]["instances"]), expected)
    assert read_mask(records[0]["overlap"]).sum() == 100
    assert records[0]["categories"].tolist() == [4, 2, 9, 5]
    assert len(records) == 5 and not read_mask(records[1]["instances"]).any()


@pytest.mark.parametrize(
    "name, width, message", [("gone.jpg", 60, "lacks 1 .* gone.jpg"), ("8.jpg", 61, "8.jpg is 60")]
)
def test_coco_error_names_image_that_mismatches_its_entry(
    coco, tmp_path, log, name, width, message
):
    entry = {"id": 8, "file_name": name, "width": width, "height": 40}
    with pytest.raises(UserError, match=message):
        build_dataset(
            coco_dataset.make_official_layout_builder(
                "val", write_edited_coco(coco, tmp_path, images=[entry])
            ),
            tmp_path,
        )
    assert "annotates 4 images that it does not list" in log.text


@pytest.mark.parametrize("form", ["a/{}", "a\\{}", "val2017/a/{}", "./images/val2017/a/{}"])
def test_coco_from_other_tools_reads_as_the_clean_file(coco, tmp_path, records, form):
    clean = json.loads((coco / "annotations/instances_val2017.json").read_text())
    for entry in clean["images"]:
        entry.update(file_name=form.format(entry["file_name"]), width=60.0)
    for annotation in clean["annotations"]:
        (code,) = rle.frPyObjects(annotation["segmentation"], 40, 60)
        annotation.update(segmentation=code | {"counts": code["counts"].decode()}, iscrowd="0")
    root = write_edited_coco(coco, tmp_path, **clean)
    (root / "val2017").rename(root / "a")
    (root / "val2017").mkdir()
    (root / "a").rename(root / "val2017/a")
    expected = [record | {"name": b"a/" + record["name"]} for record in records(coco, "val")]
    np.testing.assert_equal(records(root, "val"), expected)


@pytest.fixture
def views(tmp_path):
    return Views(build_dataset(synthetic.make_builder("train", 10, 16), tmp_path), 16)


def test_iterate_batches_permutes_images_each_epoch(views):
    images = np.concatenate([b["image"] for b in iterate_batches(views, 0, 4, range(5))])
    first, second = ([image.tobytes() for image in epoch] for epoch in np.split(images, 2))
    assert set(first) == set(second) == {views.load_pixels(index).tobytes() for index in range(10)}
    assert first != second
    assert not np.array_equal(load_batch(views, 1, 4, 0)["image"], images[:4])


@pytest.mark.parametrize("crops", [0, 3])
def test_load_batch_process_slices_form_the_global_batch(views, crops):
    views = dataclasses.replace(views, crops=crops, flip=True, min_crop=0.6)
    process_batches = [
        load_batch(views, 5, 12, 7, range(4 * host, 4 * host + 4))["image"] for host in range(3)
    ]
    np.testing.assert_array_equal(
        np.concatenate(process_batches), load_batch(views, 5, 12, 7)["image"]
    )
    seen = {
        image.tobytes() for b in iterate_batches(views, 0, 10, range(60)) for image in b["image"]
    }
    assert len(seen) == 60 if crops else len(seen) > 590


def test_prefetch_bounds_its_lookahead():
    items, ahead = iter(range(100)), threading.Event()

    def record_call(item):
        if item == 2:
            ahead.set()
        return item

    results = map_with_prefetch(record_call, items, threads=2)
    assert next(results) == 0 and ahead.wait(30)
    assert operator.length_hint(items) == 97
    assert list(results) == list(range(1, 100))


def make_corner_encoder(calls, **settings):
    def encode_pixels(pixels):
        calls.append(len(pixels))
        return pixels[:, :2, :2].astype(np.float16)

    return FrozenEncoder("features", settings, (2, 2, 3), np.dtype(np.float16), encode_pixels)


def test_feature_cache_writes_only_missing_shards(views):
    views, calls = dataclasses.replace(views, crops=7, flip=True), []
    cache = FeatureCache(views, make_corner_encoder(calls))
    shards = cache.fill_shards()
    assert calls == [8] * 18
    shards.get_path(1).unlink()
    cache.fill_shards()
    assert calls == [8] * 20
    np.testing.assert_array_equal(np.load(shards.get_path(1))[3], shards.read_entry(131))
    for entry in range(len(views)):
        np.testing.assert_array_equal(shards.read_entry(entry), views.load_pixels(entry)[:2, :2])


def test_feature_cache_key_depends_on_all_inputs(views, tmp_path):
    other = build_dataset(synthetic.make_builder("train", 11, 16), tmp_path)
    changes = [{}, {"size": 8}, {"crops": 2}, {"flip": True}, {"dataset": other}]
    caches = [
        FeatureCache(dataclasses.replace(views, **c), make_corner_encoder([])) for c in changes
    ]
    caches.append(FeatureCache(views, make_corner_encoder([], revision="b")))
    assert len({cache.directory for cache in caches}) == 6


def test_feature_cache_reports_skip_reason(views, monkeypatch):
    cache = FeatureCache(views, make_corner_encoder([]))
    assert cache.get_skip_reason(10, 240) is None
    assert "shorter" in cache.get_skip_reason(9, 240)
    assert "cache_limit_gb" in cache.get_skip_reason(10, 239)
    assert "random" in FeatureCache(
        dataclasses.replace(views, crops=0), cache.encoder
    ).get_skip_reason(10, 240)
    assert "no room" in cache.get_skip_reason(10, 240, reserved_bytes=1e18)
    monkeypatch.setattr(cache_module, "MIN_FREE_BYTES", 1e18)
    assert "no room" in cache.get_skip_reason(10, 240)
    cache.fill_shards()
    assert cache.get_skip_reason(0, 240) is None
