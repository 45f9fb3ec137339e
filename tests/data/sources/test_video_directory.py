"""`data.dir` with video files."""

import io

import numpy as np
import pytest
from layouts import list_record_names, make_builder, save_image
from PIL import Image
from support import make_image
from video_files import make_frames, truncate_file, write_video

from ocd.config.defaults import default_config
from ocd.data.builder import build_dataset
from ocd.data.datasets import check_folder_dataset_files, get_default_split
from ocd.data.image_hash import hash_image
from ocd.data.sources import video_directory, video_samples
from ocd.data.videos import Video, decode_frames
from ocd.errors import UserError

pytestmark = pytest.mark.usefixtures("empty_cache")


def write_clip(path, frame_count=10, seed=0, **options):
    """Writes 10 frames a second."""
    frames = make_frames(frame_count, 32, 24, seed)
    return write_video(path, frames, options={"preset": "ultrafast", "qp": "4"}, **options)


def touch_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")
    return root


def list_files(root, split, **options):
    return {p.relative_to(root).as_posix() for p in make_builder(root, split, **options).files}


def test_dataset_samples_two_frames_a_second_beside_images(tmp_path):
    path = write_clip(tmp_path / "data/a.mp4", 12)
    save_image(make_image(0), tmp_path / "data/b.png")
    dataset = build_dataset(make_builder(tmp_path / "data", "all"), tmp_path / "cache")
    records = list(dataset.records)
    assert list_record_names(records) == ["b.png", *(f"a.mp4/{i:05}.png" for i in (0, 5, 10))]
    expected = Image.fromarray(make_frames(6, 32, 24)[5]).resize((13, 10))
    assert (
        np.abs(np.asarray(Image.open(io.BytesIO(records[2]["image"])), int) - expected).mean() < 8
    )
    assert dataset.image_hashes[2] == hash_image(list(decode_frames(Video(path)))[5].load_image())


def test_sample_video_spreads_bounded_count_over_long_video(tmp_path, monkeypatch):
    monkeypatch.setattr(video_samples, "MAX_SAMPLE_COUNT", 6)
    directory, samples = video_samples.sample_video(write_clip(tmp_path / "a.mkv", 90), 8, tmp_path)
    assert [sample.frame_index for sample in samples] == [0, 20, 40, 60, 80]
    assert len(list(directory.glob("*.png"))) == 5


def test_sample_video_decodes_once_and_repairs_cache(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "a.mp4")
    directory, samples = video_samples.sample_video(path, 8, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(video_samples, "decode_frames", None)
        assert video_samples.sample_video(path, 8, tmp_path) == (directory, samples)
    truncate_file(directory / "00005.png")
    video_samples.sample_video(path, 8, tmp_path)
    assert (directory / "00005.png").stat().st_size == samples[1].byte_count
    assert len(video_samples.sample_video(write_clip(path, 15), 8, tmp_path)[1]) == 3


@pytest.mark.parametrize("name", ["auto", "folder"])
def test_dataset_holds_out_whole_videos(tmp_path, name):
    names = {f"{index}.{suffix}" for index in range(30) for suffix in ("mp4", "MOV")}
    touch_files(tmp_path, names)
    train, val = (list_files(tmp_path, split, name=name) for split in ("train", "val"))
    assert train | val == names and 0 < len(val) < 20
    assert {n.split(".")[0] for n in train}.isdisjoint(n.split(".")[0] for n in val)
    data = default_config().data
    data.update(name=name, dir=str(tmp_path))
    check_folder_dataset_files(data)
    assert get_default_split(data) == "all"


def test_dataset_holds_out_end_of_single_video(tmp_path, records, log):
    path = write_clip(tmp_path / "a.mp4", 50)
    train, val = (list_record_names(records(path, split)) for split in ("train", "val"))
    assert train == [f"a.mp4/{index:05}.png" for index in range(0, 40, 5)]
    assert val == ["a.mp4/00045.png"] and "scores are optimistic" in log.text
    with pytest.raises(UserError, match="b.mp4 is the only video, and too short"):
        records(write_clip(tmp_path / "b.mp4"), "train")


def test_dataset_reports_damaged_videos_with_damaged_images(tmp_path, records):
    truncate_file(write_clip(tmp_path / "data/a.mkv"))
    write_clip(touch_files(tmp_path / "data", ["b.mp4", "c.jpg"]) / "d.mp4")
    with pytest.raises(UserError, match=r"(?s)3 problem.*b\.mp4.*c\.jpg.*a\.mkv: it is truncated"):
        records(tmp_path / "data", "all")


@pytest.mark.parametrize("clip_name", ["{}.MOV", "{}_HEVC.MOV", "{}.heic.mov"])
def test_live_photo_clip_follows_its_still(tmp_path, clip_name):
    touch_files(tmp_path, [f"IMG_{index}.HEIC" for index in range(40)])
    stills = {split: list_files(tmp_path, split) for split in ("train", "val")}
    touch_files(tmp_path, [clip_name.format(f"IMG_{index}") for index in range(40)])
    for split, names in stills.items():
        clips = {clip_name.format(name.removesuffix(".HEIC")) for name in names}
        assert list_files(tmp_path, split) == names | clips


def test_video_follows_held_out_directory(tmp_path):
    touch_files(tmp_path, [f"{i}/{name}" for i in range(30) for name in ("a.jpg", "b.mp4")])
    val = list_files(tmp_path, "val")
    assert val == {f"{name.split('/')[0]}/{file}" for name in val for file in ("a.jpg", "b.mp4")}


def test_dataset_keeps_split_directories_of_videos(tmp_path, log):
    touch_files(tmp_path, ["train/a.mp4", "train/b.jpg", "val/c.mp4", "demo.mp4"])
    assert list_files(tmp_path, "train") == {"train/a.mp4", "train/b.jpg"}
    assert list_files(tmp_path, "val") == {"val/c.mp4"} and "demo.mp4" in log.text


def test_dataset_with_masks_skips_videos_with_warning(tmp_path, log):
    touch_files(tmp_path, ["images/a.jpg", "masks/a.png", "source.mp4"])
    assert make_builder(tmp_path, "all").has_masks and "source.mp4" in log.text


@pytest.mark.parametrize("directories", [["."], ["train", "val"], ["train", "test"]])
def test_match_fingerprint_finds_images_of_run_that_ignored_videos(tmp_path, directories):
    def make_builders():
        return {split: make_builder(tmp_path, split) for split in ("train", "val")}

    touch_files(tmp_path, [f"{d}/{index}.jpg" for d in directories for index in range(9)])
    stored = make_builders()
    touch_files(tmp_path, [f"{d}/{index}.mov" for d in directories for index in range(12)])
    builders = make_builders()
    assert set(stored["val"].files) < set(builders["val"].files)
    for expected in (stored, builders):
        fingerprint = expected["train"].compute_fingerprints()[0]
        matched = video_directory.match_fingerprint(builders, fingerprint)
        assert [b.files for b in matched.values()] == [b.files for b in expected.values()]
