import tracemalloc

import numpy as np
import pytest
from support import compute_relative_error, make_image, make_tiny_config, write_run

import ocd
from ocd import Scene, UserError
from ocd.masks.merge import merge_slots
from ocd.masks.options import resolve_mask_options
from ocd.masks.refine import refine_masks


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def make_soft_masks(*shape):
    soft = np.random.default_rng(0).random(shape, np.float32)
    return soft / soft.sum(axis=0)


def make_scene(attention, size):
    vectors = np.zeros((len(attention), 4), np.float32)
    return Scene(vectors, attention, vectors, size)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ocd.load(write_run(make_tiny_config(), tmp_path_factory.mktemp("run")))


def test_resolve_mask_options_rejects_masks_past_the_limit():
    with pytest.raises(UserError, match="slots=256 at resolution=1024.*at most 32 slots"):
        resolve_mask_options(ocd.preset("demo"), (32, 32, 32), slots=256, resolution=1024)


@pytest.mark.parametrize(
    "preset, shape, slots",
    [
        ("photos", (16, 16, 384), 256),
        ("coda_coco", (32, 32, 768), 256),
        ("codit_movi_e", (64, 64, 128), None),
        ("demo", (32, 32, 32), "auto"),
    ],
)
def test_resolve_mask_options_accepts_presets_at_the_highest_resolution(preset, shape, slots):
    assert (
        resolve_mask_options(ocd.preset(preset), shape, slots, 1024, refine=True).resolution == 1024
    )


def test_encode_applies_the_limit_to_the_slots_of_a_start_scene(model):
    state = np.zeros((256, model.config.slots.size), np.float32)
    start = Scene(state, make_soft_masks(256, 2, 2), state, (40, 60))
    with pytest.raises(UserError, match="slots=256 at resolution=400"):
        model.encode(make_image(0), start=start, resolution=400)


def test_encode_runs_large_images_one_at_a_time(model, monkeypatch):
    images = [make_image(0), make_image(1)]
    batch_sizes = []
    encode = model.scene_encoder._encode_pixels
    expected = [model.encode(image).attention for image in images]

    def record_batch_size(trainable, frozen, pixels, *arguments, **options):
        batch_sizes.append(len(pixels))
        return encode(trainable, frozen, pixels, *arguments, **options)

    monkeypatch.setattr("ocd.inference.scene_encoder.THREAD_BUDGET_BYTES", 1)
    monkeypatch.setattr(model.scene_encoder, "_encode_pixels", record_batch_size)
    assert compute_relative_error(model.encode(images).attention, expected) < 1e-6
    assert batch_sizes == [1, 1]


def test_scene_masks_needs_little_more_than_its_result():
    scene = make_scene(make_soft_masks(32, 8, 8), (300, 400))
    assert measure_peak_bytes(lambda: scene.masks) < 1.2 * scene.masks.nbytes


def test_scene_labels_of_a_panorama_needs_no_full_width_copy_of_the_masks():
    soft = make_soft_masks(64, 128, 16)
    scene = make_scene(soft, (8, 6000))
    assert measure_peak_bytes(lambda: scene.labels) < 100e6
    np.testing.assert_array_equal(scene.labels, scene.masks.argmax(axis=0))


def test_scene_masks_rejects_a_result_past_the_limit():
    with pytest.raises(UserError, match="scene.masks.*11.4 GiB.*scene.labels"):
        _ = make_scene(make_soft_masks(256, 2, 2), (3000, 4000)).masks


def test_refine_masks_needs_less_than_two_copies_of_its_result():
    soft, image = make_soft_masks(256, 24, 32), np.asarray(make_image(0, 128, 96))
    assert measure_peak_bytes(lambda: refine_masks(soft, image)) < 2 * 16 * soft.nbytes


def test_merge_slots_needs_less_than_three_copies_of_the_features():
    soft, features = make_soft_masks(3, 64, 64), make_soft_masks(64, 64, 128)
    assert measure_peak_bytes(lambda: merge_slots(soft, features)) < 3 * features.nbytes
