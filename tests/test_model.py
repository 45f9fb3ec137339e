import jax
import numpy as np
import pytest
from support import make_image

import ocd
from ocd import UserError


@pytest.fixture(scope="module")
def model(feature_run):
    return ocd.load(feature_run)


def test_encode_covers_the_image_with_a_rectangular_grid(model):
    scene = model.encode(make_image(0, 90, 50))
    assert (scene.slots.shape, scene.attention.shape) == ((3, 8), (3, 4, 7))
    assert scene.masks.shape == (3, 50, 90)
    np.testing.assert_allclose(scene.masks.sum(axis=0), 1, atol=1e-5)
    edge_changed = np.array(make_image(0, 90, 50))
    edge_changed[:, :8] = 0
    assert np.abs(model.encode(edge_changed).slots - scene.slots).max() > 1e-3


def test_encode_batch_matches_single_images(model):
    images = np.stack([make_image(seed, 40, 40) for seed in range(11)])
    batch = model.encode(images)
    assert batch.labels.shape == (11, 40, 40)
    for image, scene in zip(images, batch, strict=True):
        np.testing.assert_allclose(scene.masks, model.encode(image).masks, atol=2e-3)


def test_encode_rejects_a_batch_of_mixed_sizes(model):
    with pytest.raises(UserError, match="differ in size"):
        model.encode([make_image(0, 40, 40), make_image(0, 41, 40)])


def test_encode_uses_the_given_seed_and_slot_count(model):
    image = make_image(0, 40, 40)
    np.testing.assert_array_equal(model.encode(image).slots, model.encode(image, seed=0).slots)
    assert not np.allclose(model.encode(image).slots, model.encode(image, seed=1).slots)
    assert model.encode(image, slots=5).masks.shape == (5, 40, 40)


def test_encode_keeps_slot_order_of_start_scene(model):
    first, second = make_image(0, 40, 40), make_image(1, 40, 40)
    scene, order = model.encode(first), [2, 0, 1]
    renumbered = ocd.Scene(scene.slots[order], scene.attention[order], scene.state[order], (40, 40))
    following = model.encode(second, start=scene).masks
    assert not np.allclose(following, following[order], atol=0.01)
    renumbered_following = model.encode(second, start=renumbered).masks
    np.testing.assert_allclose(renumbered_following, following[order], atol=1e-4)


def test_encode_compiles_at_most_seven_shapes(pixel_run, caplog):
    model = ocd.load(pixel_run)
    with jax.log_compiles():
        for width in (1, 9, 15, 22, 29, 30, 31, 41, 45, 55, 70, 95, 3000):
            assert model.encode(make_image(0, width, 30)).labels.shape == (30, width)
    compiles = [m for m in caplog.messages if m.startswith("Compiling") and "uint8" in m]
    assert len(compiles) == 7
