import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import sample_normal

import ocd
from ocd import Scene, UserError
from ocd.visualization.overlays import render_numbered_overlay

TARGET_LABELS = np.array([[1, 1, 1, 1], [1, 0, 1, 2], [1, 1, 1, 2]])
SOURCE_LABELS = np.array([[2, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0]])


def make_scene(labels, seed=0):
    attention = np.moveaxis(np.eye(3, dtype=np.float32)[labels], -1, -3)
    shape = (*labels.shape[:-2], 3)
    slots, state = sample_normal(*shape, 5, seed=seed), sample_normal(*shape, 2, seed=seed)
    return Scene(slots, attention, state, (30, 40))


@pytest.fixture
def target():
    return make_scene(TARGET_LABELS)


@pytest.fixture
def source():
    return make_scene(SOURCE_LABELS.repeat(2, 0).repeat(2, 1), seed=1)  # on a finer grid


def test_scene_is_immutable(target, source):
    slots = target.slots.copy()
    target.without(0), target.swap(0, source, 1), target.add(source, 1), target.emphasise(2)
    assert target.present.all() and not target.edited.any() and not target.emphasis.any()
    np.testing.assert_array_equal(target.slots, slots)
    with pytest.raises(ValueError, match="read-only"):
        target.slots[0] = 0
    given = Scene(slots, target.attention, target.state, target.size)
    slots[:] = 0
    assert given.slots.all()


def test_background_is_the_slot_on_the_border_and_not_the_largest():
    labels = np.pad(np.zeros((8, 8), int), 1, constant_values=1)  # a close-up of slot 0
    assert make_scene(labels).background == 1
    labels[5:] = 2  # a table under a wall
    assert make_scene(np.stack([labels, labels[::-1]])).background.tolist() == [1, 2]


def test_scene_finds_slots_by_position_and_background(target):
    assert (target.at(15, 15), target.at(39, 29), target.at(0, 29), target.background) == (
        0,
        2,
        1,
        1,
    )
    assert target.without(1).background == 2


def test_without_keeps_indices_and_marks_the_region(target):
    for edited in (target.without(0).without(2), target.without(0, 2), target.only(1)):
        assert edited.present.tolist() == [False, True, False]
        np.testing.assert_array_equal(edited.edited, TARGET_LABELS != 1)
        np.testing.assert_array_equal(edited.slots, target.slots)


def test_add_appends_a_foreground_slot(target, source):
    added = target.without(0).add(source, 2)
    np.testing.assert_array_equal(added.slots, [*target.slots, source.slots[2]])
    np.testing.assert_array_equal(added.edited, (TARGET_LABELS == 0) | (SOURCE_LABELS == 2))
    np.testing.assert_allclose(added.masks.sum(axis=0), 1, atol=1e-6)
    assert added.present.tolist() == [False, True, True, True] and added.at(2, 2) == 3


def test_swap_marks_both_regions_except_for_a_background(target, source):
    swapped, behind = target.emphasise(0).swap(0, source, 1), target.with_background(source)
    np.testing.assert_array_equal(swapped.slots, [source.slots[1], *target.slots[1:]])
    np.testing.assert_array_equal(swapped.edited, (TARGET_LABELS == 0) | (SOURCE_LABELS == 1))
    assert not swapped.emphasis.any()
    np.testing.assert_array_equal(behind.slots, [target.slots[0], source.slots[0], target.slots[2]])
    np.testing.assert_array_equal(behind.edited, TARGET_LABELS == 1)
    np.testing.assert_array_equal(behind.labels, target.labels)


def test_edits_include_duplicate_slots(target, source):
    mask_scale = np.array([0.6, 1, 1, 0.4], np.float32)[:, None, None]  # 3 is hidden behind 0
    duplicated = Scene(
        sample_normal(4, 5),
        target.attention[[0, 1, 2, 0]] * mask_scale,
        sample_normal(4, 2),
        target.size,
    )
    assert duplicated.without(0).present.tolist() == [False, True, True, False]
    assert duplicated.without(2).present.tolist() == [True, True, False, True]
    assert duplicated.only(0).present.tolist() == [True, False, False, True]
    assert duplicated.emphasise(0, 2).emphasis.tolist() == [2, 0, 0, 2]
    assert duplicated.swap(0, source, 1).present.tolist() == [True, True, True, False]
    added = target.add(duplicated, 3)
    np.testing.assert_array_equal(added.slots[3], duplicated.slots[3])
    np.testing.assert_allclose(added.attention[3], TARGET_LABELS == 0, atol=1e-6)
    uniform = Scene(target.slots, np.full((3, 7, 9), 1 / 3, np.float32), target.state, target.size)
    assert uniform.without(0).present.tolist() == [False, True, True]


@given(st.integers(0, 1000), st.integers(0, 4), st.booleans())
def test_batched_edit_matches_single_edits(seed, kind, one_donor):
    rng = np.random.default_rng(seed)
    batch, donors = (make_scene(rng.integers(0, 3, (2, 4, 4)), seed + n) for n in range(2))
    edit = [
        lambda scene, other: scene.without(scene.background),
        lambda scene, other: scene.only(2, scene.background).emphasise(scene.at(3, 3), 2),
        lambda scene, other: scene.add(other, 1),
        lambda scene, other: scene.swap(0, other, other.background),
        lambda scene, other: scene.with_background(other),
    ][kind]
    for index, together in enumerate(edit(batch, donors[0] if one_donor else donors)):
        alone = edit(batch[index], donors[0 if one_donor else index])
        np.testing.assert_equal(vars(together), vars(alone))


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda s: s.without(3), "no slot 3.* 0 to 2"),
        (lambda s: s.only(-1), "no slot -1"),
        (lambda s: s.without([0, 1]), "not a slot's number"),
        (lambda s: s.without(1.0), "not a slot's number"),
        (lambda s: s.without(0, 1, 2), "leaves no slot"),
        (lambda s: s.at(40, 0), "40 wide and 30 high"),
        (lambda s: s.at(0, -1), "outside the image"),
        (lambda s: s.emphasise(0, float("nan")), "must be between"),
        (lambda s: s.add(Scene(s.state, s.attention, s.state, s.size), 0), "same model's"),
        (lambda s: s.add(TARGET_LABELS, 0), "same model's"),
        (lambda s: ocd.mix([s]), "at least two"),
    ],
)
def test_edits_reject_invalid_arguments(target, edit, message):
    with pytest.raises(UserError, match=message):
        edit(target)


@given(st.integers(0, 1000), st.integers(2, 5))
def test_mix_takes_slots_from_several_images(seed, images):
    batch = make_scene(np.stack([TARGET_LABELS] * images))
    mixed = ocd.mix(batch, seed)
    image, number = np.nonzero((batch.slots == mixed.slots).all(axis=-1))
    assert sorted(number) == [0, 1, 2] and len(set(image)) == min(images, 3)
    np.testing.assert_array_equal(ocd.mix(list(batch), seed).slots, mixed.slots)


def test_numbered_overlay_renders_each_index_inside_its_region():
    labels = np.full((200, 300), 11, np.uint8)
    labels[20:120, 170:290] = 1
    labels[40:100, 190:290] = 11  # so that the middle of slot 1 is not in slot 1
    labels[130:190, 10:70] = 8
    image = Image.new("RGB", (300, 200), "gray")
    text_labels = labels[np.array(render_numbered_overlay(image, labels)).min(axis=-1) > 200]
    assert np.unique(text_labels).tolist() == [1, 8, 11]
    assert (text_labels == 1).sum() < (text_labels == 11).sum() < 3 * (text_labels == 1).sum()


@given(st.integers(0, 1000), st.integers(2, 5))
def test_mix_has_exactly_one_background(seed, images):
    shifts = np.random.default_rng(seed).integers(0, 3, images)
    batch = make_scene((TARGET_LABELS + shifts[:, None, None]) % 3)
    mixed = ocd.mix(batch, seed)
    image, number = np.nonzero((batch.slots == mixed.slots).all(axis=-1))
    assert number[number == (1 + shifts[image]) % 3].tolist() == [mixed.background]
    assert len(set(image)) > 1
