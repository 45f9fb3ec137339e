"""`ocd track` and the inputs of `Model.track`."""

import re
import shutil
import subprocess
import sys
from itertools import count

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import make_image, make_tiny_config, write_run
from video_files import make_frames, truncate_file, write_video

import ocd
from ocd.cli import main, track
from ocd.errors import UserError
from ocd.inference import video_inputs
from ocd.inference.tracked_scene import TrackedScene
from ocd.runtime import distributed
from ocd.visualization.overlays import PALETTE

FRAMES = make_frames(6)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return write_run(make_tiny_config(), tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def model(run_directory):
    return ocd.load(run_directory)


@pytest.fixture
def run_track(model, tmp_path, monkeypatch):
    """Runs the command with the loaded model, into `tmp_path / "out"`."""
    monkeypatch.setattr(track, "load_model", lambda _: model)
    return lambda *args: main(["track", "model", *map(str, args), f"--out={tmp_path / 'out'}"])


@pytest.fixture
def fixed_tracks(monkeypatch):
    """Replaces the tracker. The left half is track 1, and the right half 255 + the frame index."""

    def track_frames(encoder, frames, masking, seed):
        for index, frame in enumerate(frames):
            yield TrackedScene(
                slots=np.zeros((3, 2)),
                attention=np.float32([[[0, 1]], [[0, 0]], [[1, 0]]]),
                state=np.zeros((3, 2)),
                size=(frame.height, frame.width),
                track_ids=np.uint16([255 + index, 7, 1]),
                scores=np.float32([0.25, 0, 0.75]),
                embeddings=np.float32([[0, 1], [0, 0], [1, 0]]),
            )

    monkeypatch.setattr(video_inputs, "track_frames", track_frames)


def list_masks(tmp_path):
    masks = tmp_path / "out/masks"
    return sorted(path.relative_to(masks).as_posix() for path in masks.rglob("*.png"))


def read_table(tmp_path):
    return pq.read_table(tmp_path / "out/tracks.parquet").to_pylist()


def write_frames(directory, sizes):
    directory.mkdir(parents=True)
    for name, size in sizes.items():
        make_image(0, *size).save(directory / name)
    return directory


def test_track_writes_masks_of_model_track(run_track, model, tmp_path):
    path = write_video(tmp_path / "clip.mp4", FRAMES)
    assert run_track(path, "--stride=2") == 0
    assert list_masks(tmp_path) == ["clip/00000.png", "clip/00002.png", "clip/00004.png"]
    areas = []
    for index, scene in zip((0, 2, 4), model.track(path, stride=2), strict=True):
        with Image.open(tmp_path / f"out/masks/clip/{index:05}.png") as mask:
            assert mask.mode == "P"
            np.testing.assert_array_equal(mask, scene.labels)
        areas += [(index, *p) for p in zip(*np.unique_counts(scene.labels), strict=True)]
    assert [(row["frame"], row["track_id"], row["area"]) for row in read_table(tmp_path)] == areas


def test_track_writes_rows_of_visible_tracks_and_large_ids(run_track, fixed_tracks, tmp_path):
    assert run_track(write_video(tmp_path / "a.mp4", FRAMES[:2], timestamps=[0, 7])) == 0
    left = {"box": [0, 0, 32, 48], "area": 1536, "score": 0.75, "embedding": [1, 0]}
    right = {"box": [32, 0, 32, 48], "area": 1536, "score": 0.25, "embedding": [0, 1]}
    assert read_table(tmp_path) == [
        {"video": "a", "frame": frame, "time": time, "track_id": track_id} | columns
        for frame, time in enumerate([0, 0.7])
        for track_id, columns in [(1, left), (255 + frame, right)]
    ]
    with Image.open(tmp_path / "out/masks/a/00001.png") as mask:
        assert mask.mode == "I;16" and np.unique(mask).tolist() == [1, 256]


def test_track_overlay_keeps_timestamps_and_colors(run_track, fixed_tracks, tmp_path):
    frames = 4 * [np.full((47, 63, 3), 128, np.uint8)]
    path = write_video(tmp_path / "a.webm", frames, "libvpx", timestamps=[0, 1, 9, 11])
    assert run_track(path) == 0
    content = (tmp_path / "out/overlays/a.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open(str(tmp_path / "out/overlays/a.mp4")) as container:
        decoded = list(container.decode(video=0))
        assert container.duration == 1_200_000
    assert [frame.time for frame in decoded] == pytest.approx([0, 0.1, 0.9, 1.1])
    for frame in decoded:
        assert (frame.format.name, frame.width, frame.height) == ("yuv420p", 64, 48)
        assert (frame.colorspace, frame.color_primaries, frame.color_range) == (1, 1, 1)
        pixels = frame.to_ndarray(format="rgb24")
        np.testing.assert_allclose(pixels[2, 2], 0.55 * 128 + 0.45 * PALETTE[1], atol=5)
        assert pixels[16:32, 8:24].max(axis=-1).min() < 100  # the outline of the id


def test_track_names_masks_after_frame_files(run_track, fixed_tracks, tmp_path):
    write_frames(tmp_path / "480p/dog", {"f10.jpg": (30, 50), "f2.jpg": (61, 41)})
    write_frames(tmp_path / "480p/cat", {"00000.jpg": (1922, 20)})
    assert run_track(tmp_path / "480p") == 0
    assert list_masks(tmp_path) == ["cat/00000.png", "dog/f10.png", "dog/f2.png"]
    with Image.open(tmp_path / "out/masks/dog/f10.png") as mask:
        assert mask.size == (30, 50) and np.max(mask) == 256
    assert {row["time"] for row in read_table(tmp_path)} == {None}
    with av.open(str(tmp_path / "out/overlays/cat.mp4")) as container:
        assert container.streams.video[0].cctx.width <= 960


def test_track_separates_videos_of_one_name(run_track, fixed_tracks, tmp_path):
    paths = [write_video(tmp_path / name, FRAMES[:1]) for name in ("x/a.mp4", "y/a.mp4")]
    assert run_track(*paths) == 0
    assert list_masks(tmp_path) == ["x/a.mp4/00000.png", "y/a.mp4/00000.png"]


def test_track_refuses_frames_of_one_stem(run_track, tmp_path, capsys):
    assert run_track(write_frames(tmp_path / "a", {"0.jpg": (8, 8), "0.png": (8, 8)})) == 1
    assert "would both be written as 0" in capsys.readouterr().err


def test_track_continues_after_bad_videos(run_track, tmp_path, capsys):
    truncate_file(write_video(tmp_path / "in/a.mkv", make_frames(20)))
    (tmp_path / "in/b.mp4").write_text("not a video")
    write_video(tmp_path / "in/c.mp4", FRAMES)
    assert run_track(tmp_path / "in") == 1
    error = capsys.readouterr().err
    masks = [name.partition("/")[0] for name in list_masks(tmp_path)]
    assert f"a.mkv: it is truncated. {masks.count('a')} frame(s)" in error and "b.mp4" in error
    assert masks.count("a") > 5 and masks.count("c") == 6
    assert len({(row["video"], row["frame"]) for row in read_table(tmp_path)}) == len(masks)
    with av.open(str(tmp_path / "out/overlays/a.mp4")) as container:
        assert container.streams.video[0].frames == masks.count("a")


@pytest.mark.parametrize("is_directory", [False, True])
def test_track_rerun_removes_masks_of_other_stride(run_track, fixed_tracks, tmp_path, is_directory):
    path = (
        write_frames(tmp_path / "a", {f"f{index}.png": (8, 8) for index in range(6)})
        if is_directory
        else write_video(tmp_path / "a.mp4", FRAMES)
    )
    assert run_track(path) == 0
    (tmp_path / "out/masks/a/notes.png").write_text("mine")
    assert run_track(path) == run_track(path, "--stride=4") == 0
    stems = ["f0", "f4"] if is_directory else ["00000", "00004"]
    assert list_masks(tmp_path) == [f"a/{stem}.png" for stem in [*stems, "notes"]]


def test_interrupted_rerun_leaves_no_table_or_overlay_of_other_masks(
    run_track, fixed_tracks, tmp_path, monkeypatch
):
    def interrupt_rendering(*_):
        raise KeyboardInterrupt

    assert run_track(path := write_video(tmp_path / "a.mp4", FRAMES)) == 0
    with monkeypatch.context() as patch:
        patch.setattr("ocd.cli.video_files.render_track_overlay", interrupt_rendering)
        assert run_track(path, "--stride=2") == 130
    assert not [*tmp_path.glob("out/*.parquet"), *tmp_path.glob("out/overlays/*.mp4")]
    assert run_track(path) == 0


@pytest.mark.parametrize("name", ["masks/a/00005.png", "overlays/a.mp4", "tracks.parquet"])
def test_track_refuses_modified_output_before_work(
    run_track, fixed_tracks, tmp_path, capsys, monkeypatch, name
):
    path = write_video(tmp_path / "a.mp4", FRAMES)
    assert run_track(path) == 0
    (tmp_path / "out" / name).write_text("edited")
    with monkeypatch.context() as patch:
        patch.setattr(video_inputs, "track_frames", None)
        assert run_track(path, "--stride=2") == 1
    assert "was modified" in capsys.readouterr().err and len(list_masks(tmp_path)) == 6
    assert run_track(path, "--stride=2", "--overwrite") == 0 and len(list_masks(tmp_path)) == 3


def test_track_keeps_table_of_other_videos(run_track, fixed_tracks, tmp_path, capsys):
    assert run_track(write_video(tmp_path / "a.mp4", FRAMES[:1])) == 0
    assert run_track(write_video(tmp_path / "b.mp4", FRAMES[1:2])) == 1
    assert "tracks.parquet" in capsys.readouterr().err and list_masks(tmp_path) == ["a/00000.png"]


def test_track_adds_a_video_but_keeps_the_tracks_of_a_changed_one(
    run_track, fixed_tracks, tmp_path
):
    write_video(tmp_path / "in/a.mp4", FRAMES[:1])
    assert run_track(tmp_path / "in") == 0
    write_video(tmp_path / "in/b.mp4", FRAMES[1:2])
    assert run_track(tmp_path / "in") == 0
    write_video(tmp_path / "in/a.mp4", FRAMES[2:5])
    assert run_track(tmp_path / "in") == 1
    assert [row["video"] for row in read_table(tmp_path)] == ["a", "a", "b", "b"]


def test_track_refuses_several_hosts(run_track, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(distributed, "get_process_count", lambda: 2)
    assert run_track(write_video(tmp_path / "a.mp4", FRAMES[:1])) == 1
    assert "one host, not 2" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_model_track_accepts_array_iterator_and_directory(model, tmp_path):
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(tmp_path / f"{5 * index}.png")
    expected = [scene.attention for scene in model.track(FRAMES[::3])]
    for frames in (np.stack(FRAMES), iter(FRAMES), tmp_path, str(tmp_path)):
        actual = [scene.attention for scene in model.track(frames, stride=3)]
        np.testing.assert_equal(actual, expected)  # the number of tracks varies by frame


def test_model_track_streams_endless_iterator(model):
    assert next(model.track(FRAMES[0] for _ in count())).size == (48, 64)


def test_model_track_validates_arguments_when_called(model, tmp_path):
    for name in ("a.mp4", "b.mp4"):
        (tmp_path / name).write_text("not a video")
    make_image(0).save(tmp_path / "still.png")
    for frames, options, message in [
        (FRAMES, {"stride": 0}, "stride"),
        (FRAMES[0], {}, r"not ndarray\[48, 64, 3\]"),
        (make_image(0), {}, "not Image"),
        ([], {}, "frames is empty"),
        (tmp_path / "missing.mp4", {}, "does not exist"),
        (tmp_path / "a.mp4", {}, "not in a supported video format"),
        (tmp_path / "still.png", {}, "is a still image"),
        (tmp_path, {}, "holds 3 videos"),
    ]:
        with pytest.raises(UserError, match=message):
            model.track(frames, **options)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_track_memory_is_flat(run_directory, tmp_path):
    # Not `ru_maxrss`, which a child inherits from this process.
    code = "import ocd.cli; assert not ocd.cli.main(); print(open('/proc/self/status').read())"
    frames = [av.VideoFrame.from_ndarray(frame) for frame in make_frames(30, 192, 144)]
    peaks = []
    for frame_count in (300, 3000):  # 3,000 frames take 250 MB
        path = tmp_path / f"{frame_count}.mp4"
        write_video(path, frames * (frame_count // 30), options={"preset": "ultrafast"})
        arguments = ["track", run_directory, path, f"--out={path.with_suffix('')}"]
        status = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
        peaks.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024)
    print(f"Peak memory in MiB: {peaks}")
    assert peaks[1] < peaks[0] + 40


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_track_overlay_plays_in_browser(run_track, fixed_tracks, tmp_path):
    from playwright.sync_api import sync_playwright

    frames = 12 * [np.full((95, 127, 3), 128, np.uint8)]
    assert run_track(write_video(tmp_path / "a.webm", frames, "libvpx")) == 0
    (tmp_path / "page.html").write_text('<video muted src="out/overlays/a.mp4"></video>')
    play_to_end = """async () => {
        const video = document.querySelector("video");
        await Promise.all([video.play(), new Promise(resolve => video.onended = resolve)]);
        const context = new OffscreenCanvas(128, 96).getContext("2d");
        context.drawImage(video, 0, 0);
        return [video.duration, video.videoWidth, [...context.getImageData(4, 4, 1, 1).data]];
    }"""
    flags = ["--disable-background-networking", "--allow-file-access-from-files"]
    flags += ["--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page()
        page.goto((tmp_path / "page.html").as_uri())
        duration, width, color = page.evaluate(play_to_end)
    assert (duration, width) == (pytest.approx(1.2), 128)
    np.testing.assert_allclose(color[:3], 0.55 * 128 + 0.45 * PALETTE[1], atol=5)
