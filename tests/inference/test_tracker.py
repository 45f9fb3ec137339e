"""The tracker, on frames whose features and slots are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax
from support import make_image, sample_normal

import ocd
from ocd.inference import tracker
from ocd.inference.track_smoothing import TrackedFrame, smooth_tracks
from ocd.inference.tracker import Tracker
from ocd.inference.video_inputs import open_frames
from ocd.masks import propagation
from ocd.masks.propagation import propagate_masks

SIZE = 16
APPEARANCES = np.eye(8, dtype=np.float32)


def make_frame(background=0, **corners):
    """Returns each patch's kind. A keyword such as `kind_2=(y, x)` adds a 4 x 4 square."""
    kinds = np.full((SIZE, SIZE), background)
    for name, (y, x) in corners.items():
        kinds[y : y + 4, x : x + 4] = int(name.removeprefix("kind_"))
    return kinds


def track_ids(frames, slot_labels=None):
    """Returns each frame's ids. The slots are `slot_labels` or the kinds, in a random order."""
    rng, state, results = np.random.default_rng(0), Tracker(), []
    for kinds, slots in zip(frames, slot_labels or frames, strict=True):
        attention = np.eye(8, dtype=np.float32)[rng.permutation(8)][:, slots]
        features = APPEARANCES[kinds]
        results.append(TrackedFrame(features, state.add_frame(features, attention)))
    ids = [tracks.ids[tracks.masks.argmax(axis=0)] for tracks in smooth_tracks(results)]
    return np.reshape(ids, (len(frames), SIZE, SIZE))


def get_ids_by_kind(frames, ids):
    return {kind: set(ids[np.stack(frames) == kind].tolist()) for kind in np.unique(frames)}


def assert_one_id_per_kind(frames):
    ids_by_kind = get_ids_by_kind(frames, track_ids(frames))
    assert all(len(ids) == 1 for ids in ids_by_kind.values())
    assert len(set.union(*ids_by_kind.values())) == len(ids_by_kind)


def test_crossing_objects_keep_their_ids():
    assert_one_id_per_kind([make_frame(kind_1=(5, x), kind_2=(7, 12 - x)) for x in range(13)])


def test_entering_object_does_not_take_the_id_of_one_that_left():
    frames = [make_frame(kind_1=(0, 0), kind_2=(8, x)) for x in range(8, 18)]
    frames += [make_frame(kind_1=(0, 0), kind_3=(8, x)) for x in range(15, 8, -1)]
    assert_one_id_per_kind(frames)


@pytest.mark.parametrize(("hidden_count", "id_count"), [(30, 1), (31, 2)])
def test_hidden_object_regains_its_id_within_30_frames(hidden_count, id_count):
    frames = [make_frame(kind_1=(0, 0), kind_2=(8, 8))] * 2
    frames += [make_frame(kind_1=(0, 0))] * hidden_count + [
        make_frame(kind_1=(0, 0), kind_2=(9, 9))
    ]
    assert len(get_ids_by_kind(frames, track_ids(frames))[2]) == id_count


def test_similar_object_far_from_a_hidden_one_gets_a_new_id():
    frames = [make_frame(kind_1=(0, 12), kind_2=(0, 0)), make_frame(kind_1=(0, 12))]
    frames.append(make_frame(kind_1=(0, 12), kind_2=(12, 12)))
    assert len(get_ids_by_kind(frames, track_ids(frames))[2]) == 2


def test_slots_that_split_or_merge_in_one_frame_change_no_id():
    frame = make_frame(kind_1=(2, 2), kind_2=(2, 6))
    split, merged = np.where(np.arange(SIZE) > 11, 5, frame), frame.clip(0, 1)
    ids = track_ids([frame] * 5, [frame, split, frame, merged, frame])
    assert (ids == ids[0]).all() and len(np.unique(ids)) == 3


def test_objects_in_one_slot_are_tracked_apart():
    frames = [make_frame(kind_1=(0, x), kind_2=(10, x)) for x in range(3)]
    ids_by_kind = get_ids_by_kind(frames, track_ids(frames, [frame.clip(0, 1) for frame in frames]))
    assert sorted(map(sorted, ids_by_kind.values())) == [[1], [2], [3]]


def test_objects_that_were_apart_keep_their_ids_while_a_slot_merges_them():
    frame = make_frame(kind_1=(2, 2), kind_2=(2, 6))
    ids = track_ids([frame] * 12, [frame] + [frame.clip(0, 1)] * 11)
    assert (ids == ids[0]).all() and len(np.unique(ids)) == 3


def test_split_that_persists_also_applies_to_earlier_frames():
    frame = make_frame(kind_1=(2, 2), kind_2=(2, 6))
    ids = track_ids([frame] * 30, [frame.clip(0, 1)] + [frame] * 29)
    assert (ids == ids[-1]).all() and len(np.unique(ids)) == 3


def test_cut_starts_new_ids_even_for_a_similar_object():
    frames = [make_frame(0, kind_1=(6, 6))] * 2 + [make_frame(2, kind_1=(6, 6))] * 2
    ids = track_ids(frames)
    assert ids[2:].min() > ids[:2].max() and (ids[2] == ids[3]).all()


def test_repeated_frame_in_a_noisy_video_is_no_cut():
    frame, state = make_frame(kind_1=(6, 6)), Tracker()
    attention = np.eye(2, dtype=np.float32)[:, frame]
    for seed in (0, 1, 1, 2):
        features = APPEARANCES[frame] + 0.1 * sample_normal(SIZE, SIZE, 8, seed=seed)
        assert state.add_frame(features, attention).ids.tolist() == [1, 2]


def test_tracker_refuses_more_ids_than_a_mask_holds(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_TRACK_ID", 3)
    with pytest.raises(ocd.UserError, match="over 3 tracks by its frame 1"):
        track_ids([make_frame(0, kind_1=(6, 6)), make_frame(2, kind_3=(6, 6))])


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([1, 2]))
def test_propagate_masks_matches_dense_attention_within_subgrids(seed, stride):
    source, target = (5 + sample_normal(4, 6, 3, seed=seed + offset) for offset in (0, 1))
    masks = softmax(sample_normal(3, 24, seed=seed), axis=0)
    x, y = target.reshape(24, 3), source.reshape(24, 3)
    positions = [((row + 0.5) / 4, (column + 0.5) / 6) for row, column in np.ndindex(4, 6)]
    costs = 30 * cdist(x, y, "sqeuclidean") / cdist(x, x, "sqeuclidean").mean()
    costs += cdist(positions, positions, "sqeuclidean") / (2 * 0.1**2)
    offsets = np.array(list(np.ndindex(4, 6))) % stride
    costs[cdist(offsets, offsets) > 0] = np.inf
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(propagation, "MAX_SUBGRID_PATCHES", 24 // stride**2)
        propagated, distances = propagate_masks(masks, source, target)
    np.testing.assert_allclose(propagated, masks @ softmax(-costs, axis=1).T, atol=1e-4)
    np.testing.assert_allclose(distances, costs.min(axis=1) / 30, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"slots": "auto", "refine": True}])
def test_first_tracked_scene_has_the_masks_of_encode(feature_run, options):
    model, image = ocd.load(feature_run), make_image(0, 64, 48)
    scene, (tracked,) = model.encode(image, **options), model.track([image], **options)
    slot_indices = [np.abs(scene.slots - slot).sum(axis=1).argmin() for slot in tracked.slots]
    assert tracked.track_ids.tolist() == list(range(1, len(slot_indices) + 1))
    assert (np.array(slot_indices)[tracked.labels - 1] == scene.labels).mean() > 0.9
    assert tracked.track_ids[tracked.at(50, 10)] == tracked.labels[10, 50]


def test_track_yields_the_frames_before_an_unreadable_one(pixel_run, tmp_path):
    scenes = []
    with pytest.raises(ocd.UserError, match="missing.png"):
        scenes.extend(ocd.load(pixel_run).track([make_image(0)] * 5 + [tmp_path / "missing.png"]))
    assert len(scenes) == 5


def test_track_copies_a_frame_that_the_iterable_reuses():
    canvas = make_image(0)

    def iterate_frames():
        for value in (10, 20):
            canvas.paste((value, 0, 0), (0, 0, *canvas.size))
            yield canvas

    assert [frame.getpixel((0, 0))[0] for frame in list(open_frames(iterate_frames(), 1))] == [
        10,
        20,
    ]


def test_single_image_arguments_name_the_mistake(pixel_run):
    model, image = ocd.load(pixel_run), make_image(0)
    with pytest.raises(ocd.UserError, match="one image"):
        model.detect([image, image])
    with pytest.raises(ocd.UserError, match="start is of type Image"):
        model.encode(image, start=image)
