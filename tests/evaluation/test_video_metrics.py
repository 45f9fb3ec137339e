"""The video metrics of `ocd evaluate`, `ocd score` and `ocd.metrics`."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from layouts import (
    MASK,
    make_builder,
    make_movi_video,
    save_image,
    write_davis,
    write_kubric,
    write_movi_frames,
)
from PIL import Image
from sklearn.metrics import adjusted_rand_score
from support import ROOT, make_image, make_tiny_config, write_run

import ocd
from ocd import UserError, cli, metrics
from ocd.data.builder import build_dataset
from ocd.data.training_images import TrainingImages
from ocd.evaluation import held_out
from ocd.evaluation.segmentation.scores import compute_ari
from ocd.evaluation.video import task
from ocd.evaluation.video.external_masks import score_video_masks
from ocd.evaluation.video.scores import Frame, score_video
from ocd.inference.tracked_scene import TrackedScene
from ocd.visualization.overlays import PALETTE, render_palette_image

KEYS = ("video_fg_ari", "video_mbo", "frame_fg_ari", "frame_mbo")
PERFECT = dict.fromkeys(KEYS, 100)
# Object 1 leaves after the first frame, so that numbering each frame from 1 changes the others.
LEAVING = [MASK, *[np.where(MASK == 1, 0, MASK)] * 2]
FRAME_NAMES = (8, 9, 10)


@st.composite
def sample_video(draw):
    shape = draw(array_shapes(min_dims=3, max_dims=3, max_side=4))
    ids = st.sampled_from([0, 1, 2, 300, 2**40])
    true, predicted = (draw(arrays(np.int64, shape, elements=ids, fill=st.nothing())) for _ in "ab")
    return true, predicted, draw(arrays(bool, shape))


def compute_expected_scores(true, predicted):
    best_ious = [
        max(
            np.sum((true == i) & (predicted == j)) / np.sum((true == i) | (predicted == j))
            for j in np.unique(predicted)
        )
        for i in np.unique(true[true > 0])
    ]
    fg_ari = adjusted_rand_score(true[true > 0], predicted[true > 0])
    return 100 * fg_ari, 100 * np.mean(best_ious) if best_ious else np.nan


@given(sample_video())
def test_video_segmentation_matches_scikit_learn_and_brute_force(video):
    actual = metrics.video_segmentation(*video)
    true, predicted = np.where(video[2], 0, video[0]), np.where(video[2], -1, video[1])
    frame_scores = np.array(list(map(compute_expected_scores, true, predicted)))
    frame_means = np.ma.masked_invalid(frame_scores).mean(axis=0).filled(np.nan)
    expected = np.array([*compute_expected_scores(true, predicted), *frame_means])
    if len(np.unique(true[true > 0])) < 2:
        expected[::2] = np.nan
    np.testing.assert_allclose([actual[key] for key in KEYS], expected, atol=1e-9)


def test_video_segmentation_rejects_a_single_image():
    with pytest.raises(UserError, match=r"\[frames, height, width\]"):
        metrics.video_segmentation(MASK, MASK)


def test_ari_does_not_overflow_for_a_long_video():
    # In the limit, the pair fractions are 3/8 for both, 1/2 for true and 5/8 for predicted.
    assert compute_ari(np.array([[2, 0], [1, 1]]) * 10**10) == pytest.approx(0.25)


def test_score_video_does_not_keep_frames():
    frames = (Frame(np.kron(MASK, np.ones((8, 8), int)), np.full((64, 64), 1)) for _ in range(200))
    tracemalloc.start()
    score_video(frames)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20 * 2 * 64 * 64 * 8  # the size of 20 frames


def write_masks(directory, masks_by_video, convert=Image.fromarray):
    for video, masks in masks_by_video.items():
        for frame, mask in zip(FRAME_NAMES, masks, strict=False):
            save_image(convert(mask), directory / f"{video}/{frame}.png")
    return directory


def write_sequences(root, masks_by_video):
    """A frame's red channel is 10 times its video's index, and its green channel its number."""
    for index, (video, masks) in enumerate(masks_by_video.items()):
        for frame in FRAME_NAMES[: len(masks)]:
            image = Image.new("RGB", (8, 8), (10 * index, frame, 0))
            save_image(image, root / f"images/{video}/{frame}.png")
    write_masks(root / "masks", masks_by_video)
    return root


def score_directory(masks, root, split=None):
    return score_video_masks(masks, None, str(root), None, split, 8).summarize_scores()


def select_scores(scores):
    return {key: scores[key] for key in KEYS}


@pytest.fixture(scope="module")
def sequences(tmp_path_factory):
    return write_sequences(tmp_path_factory.mktemp("sequences"), dict.fromkeys("abc", LEAVING))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(make_tiny_config(), tmp_path_factory.mktemp("video") / "run")


@pytest.fixture
def tracked_videos(monkeypatch):
    """Mocks a tracker that predicts `MASK`, and records the frames of each call."""
    videos = []
    attention = np.float32([label == MASK for label in range(4)])
    slots = np.zeros((4, 2))
    tracks = {"track_ids": np.uint16([0, 256, 512, 768]), "scores": np.ones(4), "embeddings": slots}
    scene = TrackedScene(slots, attention, slots, (1, 1), **tracks)

    def track_mask(encoder, frames, masking, seed):
        videos.append(list(frames))
        return (replace(scene, size=frame.size) for frame in videos[-1])

    monkeypatch.setattr(task, "track_frames", track_mask)
    return videos


def list_frame_colors(videos):
    return [[frame.getpixel((0, 0))[:2] for frame in frames] for frames in videos]


@pytest.mark.parametrize(
    "convert",
    [
        render_palette_image,
        lambda mask: Image.fromarray(PALETTE[mask]),
        lambda mask: Image.fromarray(256 * np.uint16(mask)),
    ],
    ids=["palette", "rgb", "uint16"],
)
def test_score_keeps_ids_when_an_object_leaves(sequences, tmp_path, convert):
    write_masks(tmp_path, dict.fromkeys("abc", LEAVING), convert)
    assert score_directory(tmp_path, sequences) == PERFECT | {"images": 9, "videos": 3}


def test_score_reads_palette_and_16_bit_frames_of_one_video(sequences, tmp_path):
    write_masks(tmp_path, dict.fromkeys("abc", LEAVING), render_palette_image)
    save_image(Image.fromarray(np.where(MASK == 1, 300, np.uint16(MASK))), tmp_path / "a/8.png")
    assert select_scores(score_directory(tmp_path, sequences)) == PERFECT


@pytest.mark.parametrize(
    "image, message",
    [
        (Image.fromarray(PALETTE[LEAVING[1]]).quantize(3), "another colour"),
        (Image.fromarray(PALETTE[LEAVING[1]]), "is RGB, unlike"),
        (render_palette_image(MASK[:4]), "is 8 x 4"),
    ],
)
def test_score_rejects_an_inconsistent_mask(sequences, tmp_path, image, message):
    write_masks(tmp_path, dict.fromkeys("abc", LEAVING), render_palette_image)
    image.save(tmp_path / "b/9.png")
    with pytest.raises(UserError, match=message):
        score_directory(tmp_path, sequences)


def test_score_averages_over_videos_with_enough_objects(tmp_path):
    one_object = np.uint8(MASK > 1)
    true = {"two": [MASK // 2 + 1] * 2, "one": [one_object] * 3, "none": [0 * MASK] * 2}
    swapped = {"two": [one_object, 1 - one_object], "one": [MASK] * 3, "none": [MASK] * 2}
    root = write_sequences(tmp_path / "data", true)
    scores = score_directory(write_masks(tmp_path / "predicted", swapped), root)
    fg_ari = 100 * adjusted_rand_score(np.ravel(true["two"]), np.ravel(swapped["two"]))
    expected = [fg_ari, (100 / 3 + 50) / 2, 100, (100 + 50) / 2]
    assert [scores[key] for key in KEYS] == pytest.approx(expected)


def test_score_keeps_davis_ids_and_ignores_void(tmp_path, capsys):
    root = write_davis(tmp_path / "davis", {"val": ["a"]})
    for frame in range(2):
        true = np.where(np.eye(8, dtype=bool), 255, LEAVING[frame])
        save_image(render_palette_image(true), root / f"Annotations/480p/a/{frame:05}.png")
        save_image(Image.fromarray(LEAVING[frame]), tmp_path / f"predicted/a/{frame:05}.png")
    cli.main(["score", str(tmp_path / "predicted"), f"--data={root}", "--metrics=video", "--json"])
    assert select_scores(json.loads(capsys.readouterr().out)) == PERFECT


@pytest.mark.parametrize("write_movi, digits", [(write_kubric, 1), (write_movi_frames, 8)])
def test_score_keeps_movi_ids(tmp_path, monkeypatch, write_movi, digits):
    def make_leaving_video(number):
        return make_movi_video(number) | {"segmentations": LEAVING[:2]}

    monkeypatch.setattr("layouts.make_movi_video", make_leaving_video)
    for video, frame in np.ndindex(5, 2):
        path = tmp_path / f"predicted/{video:0{digits}}/{frame:08}.png"
        save_image(Image.fromarray(LEAVING[frame]), path)
    scores = score_directory(tmp_path / "predicted", write_movi(tmp_path / "movi"))
    assert scores == PERFECT | {"images": 6, "videos": 3}


def test_score_rejects_a_split_that_cuts_videos(sequences):
    with pytest.raises(UserError, match="of the 3 frames in .* Set --split=all"):
        score_directory(sequences / "masks", sequences, "val")


@pytest.mark.parametrize("directories", [["."], ["train", "val"]])
def test_score_rejects_a_directory_without_sequences(tmp_path, directories):
    root = write_sequences(tmp_path, dict.fromkeys(directories, LEAVING))
    with pytest.raises(UserError, match="is in no video's subdirectory"):
        score_directory(root / "masks", root)


def test_score_rejects_frames_of_different_sizes(tmp_path):
    root = write_sequences(tmp_path, {"a": [MASK, np.tile(MASK, (2, 2))]})
    make_image(0, 16, 16).save(root / "images/a/9.png")
    with pytest.raises(UserError, match="a/9.png is 16 x 16, but the first frame"):
        score_directory(root / "masks", root)


def test_evaluate_rejects_a_dataset_without_videos(run):
    with pytest.raises(UserError, match="synthetic dataset has no videos"):
        ocd.load(run).evaluate(metrics="video")


def test_evaluate_tracks_frames_in_natural_order(run, sequences, tracked_videos):
    scores = ocd.load(run).evaluate(data=sequences, metrics="video", resolution=24)
    assert list_frame_colors(tracked_videos) == [[(v, f) for f in (8, 9, 10)] for v in (0, 10, 20)]
    assert tracked_videos[0][0].size == (24, 24)
    expected = [100, (100 / 3 + 200) / 3, 100, 100]  # the mock keeps a mask where object 1 was
    assert [scores[key] for key in KEYS] == pytest.approx(expected)


@pytest.mark.parametrize("images, video_count", [(1, 1), (8, 2), (100, 3)])
def test_evaluate_samples_whole_videos(run, sequences, tracked_videos, images, video_count):
    scores = ocd.load(run).evaluate(data=sequences, metrics="video", images=images)
    assert list(map(len, tracked_videos)) == [3] * video_count
    assert (scores["images"], scores["videos"]) == (3 * video_count, video_count)


def test_evaluate_excludes_whole_videos(run, sequences, tracked_videos, monkeypatch, tmp_path):
    hashes = build_dataset(make_builder(sequences, "all"), tmp_path).image_hashes
    trained = {hashes[4]}
    monkeypatch.setattr(
        held_out, "load_training_images", lambda *_: TrainingImages("", frozenset(trained), True)
    )
    assert ocd.load(run).evaluate(data=sequences, metrics="video")["excluded_images"] == 3
    assert [frames[0] for frames in list_frame_colors(tracked_videos)] == [(0, 8), (20, 8)]
    trained.update(hashes[::3])
    with pytest.raises(UserError, match="trained on frames of all 3 videos"):
        ocd.load(run).evaluate(data=sequences, metrics="video")


def test_evaluate_shows_and_saves_video_metrics_with_others(run, sequences, tmp_path, capsys):
    run = shutil.copytree(run, tmp_path / "run")
    cli.main(
        ["evaluate", str(run), f"--data={sequences}", "--metrics=video,segmentation", "--images=1"]
    )
    table = capsys.readouterr().out
    assert table.startswith("3 images of folder/all, in 1 video") and "whole video" in table
    header, *rows = next(run.glob("evaluations/*.csv")).read_text().splitlines()
    assert {*KEYS, "fg_ari"} <= set(header.split(",")) and len(rows) == 3
    assert "video_mbo" in ocd.compare(run).format_table()


def test_evaluate_equals_score_of_the_output_of_track(run, tmp_path):
    root = write_sequences(tmp_path / "data", dict.fromkeys("ab", LEAVING))
    for index, path in enumerate(sorted(root.glob("images/*/*.png"))):
        make_image(index, 16, 16).save(path)  # the model's size, so that neither command resizes
    write_masks(root / "masks", dict.fromkeys("ab", [m.repeat(2, 0).repeat(2, 1) for m in LEAVING]))
    cli.main(["track", str(run), str(root / "images"), f"--out={tmp_path / 'out'}"])
    results = score_video_masks(tmp_path / "out/masks", None, str(root), None, None, 16)
    assert ocd.load(run).evaluate(data=root, metrics="video") == results.summarize_scores()


@pytest.mark.slow
def test_evaluate_gives_the_same_rows_on_two_processes(run, tmp_path):
    masks = {"a": LEAVING, "b": [MASK.T] * 2, "c": [MASK // 2] * 2}
    root = write_sequences(tmp_path / "data", masks)
    scores = ocd.load(run).evaluate(data=root, metrics="detection,video", out=tmp_path / "one")
    launch = [sys.executable, ROOT / "launch/local.py", "--processes=2", "--cpu-devices=1", "--"]
    command = [sys.executable, "-c", "import sys, ocd.cli; sys.exit(ocd.cli.main())", "evaluate"]
    flags = [f"--data={root}", "--metrics=detection,video", f"--out={tmp_path / 'two'}"]
    subprocess.run([*launch, *command, run, *flags], check=True, timeout=3600)
    one, two = (next(tmp_path.glob(f"{name}/*.csv")) for name in ("one", "two"))
    assert two.read_text() == one.read_text()
    assert json.loads(two.with_suffix(".json").read_text())["scores"] == scores
