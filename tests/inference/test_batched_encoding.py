import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax
from support import make_image, sample_normal

import ocd
from ocd.cli import main, segment
from ocd.data.images import read_mask
from ocd.masks import refine
from ocd.runtime.partial_batch import map_valid_chunks


@pytest.fixture(scope="module")
def model(feature_run):
    return ocd.load(feature_run)


def run_segment(model, monkeypatch, directory, *flags):
    """Returns the number of device calls."""
    calls = []
    encode_pixels = model.scene_encoder._encode_pixels

    def record_call(*arguments, **options):
        calls.append(None)
        return encode_pixels(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(segment, "load_model", lambda _: model)
        patch.setattr(model.scene_encoder, "_encode_pixels", record_call)
        patch.setattr("ocd.masks.options.refine_masks", None)  # would be a call for each image
        assert main(["segment", "model", str(directory), f"--out={directory}/out", *flags]) == 0
    return len(calls)


@pytest.mark.parametrize("refine", [False, True])
def test_segment_takes_13_device_calls_for_100_images(model, monkeypatch, tmp_path, refine):
    for index in range(100):
        make_image(index, 40, 30).save(tmp_path / f"{index}.png")
    assert run_segment(model, monkeypatch, tmp_path, *["--refine"] * refine) == 13
    for index in range(100):
        expected = model.encode(tmp_path / f"{index}.png", refine=refine).labels
        np.testing.assert_array_equal(read_mask(tmp_path / f"out/masks/{index}.png"), expected)


def test_segment_batches_interleaved_sizes_by_input_shape(model, monkeypatch, tmp_path):
    sizes = [(40, 30), (33, 33), (81, 60)] * 4  # the first and the last are both 4:3
    for index, size in enumerate(sizes):
        make_image(index, *size).save(tmp_path / f"{index:02}.png")
    assert run_segment(model, monkeypatch, tmp_path) == 2
    for index in range(len(sizes)):
        expected = model.encode(tmp_path / f"{index:02}.png").labels
        np.testing.assert_array_equal(read_mask(tmp_path / f"out/masks/{index:02}.png"), expected)


def test_segment_continues_after_file_changes_between_reads(model, monkeypatch, tmp_path, capsys):
    for index in range(12):
        make_image(index, 40, 30).save(tmp_path / f"{index}.png")
    encode_pixels = model.scene_encoder.encode_pixels

    def truncate_and_encode(*arguments):
        (tmp_path / "0.png").write_bytes(b"")
        return encode_pixels(*arguments)

    monkeypatch.setattr(model.scene_encoder, "encode_pixels", truncate_and_encode)
    monkeypatch.setattr(segment, "load_model", lambda _: model)
    assert main(["segment", "model", str(tmp_path), f"--out={tmp_path}/out"]) == 1
    assert f"Cannot read {tmp_path}/0.png" in capsys.readouterr().err
    for directory in ("masks", "overlays"):
        stems = {int(path.stem) for path in (tmp_path / "out" / directory).glob("*g")}
        assert stems == set(range(1, 12))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_encode_gives_an_image_the_same_bits_in_any_batch(feature_run, monkeypatch, backend):
    model = ocd.load(feature_run)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)  # selects the chunk size
    images = [make_image(index, 30, 30) for index in range(10)]
    batch = model.encode(images)
    for index in (0, 5, 9):
        np.testing.assert_array_equal(model.encode(images[index]).slots, batch.slots[index])


@pytest.mark.parametrize(("chunk_size", "computed_count"), [(1, 3), (2, 4), (8, 8)])
def test_map_valid_chunks_skips_the_chunks_of_padding(chunk_size, computed_count):
    values = np.arange(1.0, 9)
    actual = map_valid_chunks(lambda x: {"y": -x}, values, np.int32(3), chunk_size)["y"]
    np.testing.assert_array_equal(actual, np.where(values <= computed_count, -values, 0))


@settings(max_examples=8)
@given(st.integers(9, 40), st.integers(12, 50))
def test_downsample_image_matches_pillow(height, width):
    image = make_image(0, width, height)
    expected = np.asarray(image.resize((12, 9), Image.Resampling.BOX)).transpose(2, 0, 1)
    actual = jax.jit(refine.downsample_image, static_argnums=1)(np.asarray(image), (9, 12))
    np.testing.assert_allclose(actual, expected, atol=1)  # Pillow may round the other axis first
    assert np.mean(actual == expected) > 0.7


def test_refine_masks_matches_a_loop_over_pixels():
    image = np.asarray(make_image(0, 7, 5))
    masks = softmax(sample_normal(11, 5, 7), axis=0)  # more than one chunk
    transitions = np.zeros((5, 7, 5, 7))
    offsets = [(d * i, d * j) for d in (1, 2, 4) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
    for pixel in np.ndindex(5, 7):
        neighbors = tuple(np.add(pixel, offsets).clip(0, (4, 6)).T)
        differences = np.abs(image[neighbors].astype(float) - image[pixel]).mean(axis=1)
        weights = softmax(-differences / (0.2 * (differences.mean() + 0.25)))
        np.add.at(transitions[pixel], neighbors, weights)
    expected = masks.reshape(11, 35) @ np.linalg.matrix_power(transitions.reshape(35, 35), 10).T
    np.testing.assert_allclose(
        refine.refine_masks(masks, image).reshape(11, 35), expected, atol=1e-5
    )
