"""The frame reader, on files that FFmpeg and Pillow encode."""

import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import make_image
from video_files import make_flat_frame, make_frames, truncate_file, write_silence, write_video

from ocd.data import decoding
from ocd.data.images import find_images, read_image
from ocd.data.videos import find_videos, get_natural_key, read_frames
from ocd.errors import UserError

FASTSTART = {"movflags": "faststart"}
LOSSLESS = {"options": {"qp": "0"}}
FRAMES = make_frames(40)
CONTAINERS = {
    "faststart.mp4": {"flags": FASTSTART},
    "fragmented.mp4": {"flags": {"movflags": "frag_keyframe+empty_moov"}, "gop_size": 10},
    "a.mkv": {},
    "long_audio.mkv": {"audio_seconds": 7},
    "late_start.mkv": {"timestamps": range(100, 140)},
    "a.webm": {"codec": "libvpx"},
    "dropped_frames.avi": {"codec": "mpeg4", "timestamps": range(0, 80, 2), "qmax": 3},
    "a.flv": {},
    "a.ts": {},
    "hevc.ts": {"codec": "libx265"},
    "a.m2ts": {},
    "a.h264": {},
}


def read_video(path, stride=1):
    """Returns the frames, their pixels, and the error's message or None."""
    (video,) = find_videos(path)
    frames, images = [], []
    try:
        for frame, image in read_frames(video, stride, lambda *pair: pair):
            frames.append(frame)
            images.append(np.asarray(image))
    except UserError as error:
        return frames, images, str(error)
    return frames, images, None


def assert_similar(actual, expected, tolerance=6):
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(np.asarray(actual, float) - expected).mean() < tolerance


def find_packet_centers(path):
    with av.open(str(path)) as container:
        return [packet.pos + packet.size // 2 for packet in container.demux() if packet.size]


def write_animation(path, count=12, **options):
    first, *others = map(Image.fromarray, FRAMES[:count])
    first.save(path, save_all=True, append_images=others, **options)
    return path


@pytest.mark.parametrize("name", CONTAINERS)
def test_reader_reads_healthy_file_and_reports_truncated_one(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES, **CONTAINERS[name])
    frames, images, error = read_video(path)
    assert error is None and [frame.index for frame in frames] == list(range(40))
    assert_similar(images, FRAMES, 8)
    assert frames[-1].time - frames[0].time == pytest.approx(7.8 if "avi" in name else 3.9)

    fraction = 0.7
    if name == "a.h264":  # a raw stream that is cut between two frames is valid
        fraction = find_packet_centers(path)[28] / path.stat().st_size
    frames, partial_images, error = read_video(truncate_file(path, fraction))
    assert str(path) in error and "truncated" in error and f"{len(frames)} frame(s)" in error
    assert 15 < len(frames) < 40
    np.testing.assert_array_equal(partial_images[:15], images[:15])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_reader_reports_cut_between_last_packets(tmp_path, name):
    codec = "mpeg4" if name == "a.avi" else "libx264"
    path = write_video(tmp_path / name, FRAMES, codec, flags=FASTSTART if "mp4" in name else {})
    with av.open(str(path)) as container:
        previous, last = [packet for packet in container.demux() if packet.size][-2:]
        content = path.read_bytes()
        path.write_bytes(content[: content.index(bytes(previous)) + previous.size])
    frames, _, error = read_video(path)
    assert len(frames) == 39 and "it is truncated" in error


@pytest.mark.parametrize("slice_count", [1, 3])
def test_reader_never_yields_frame_that_is_cut_in_half(tmp_path, slice_count):
    path = write_video(tmp_path / "a.h264", FRAMES, options={"slices": str(slice_count)})
    content = path.read_bytes()
    expected = {image.tobytes() for image in read_video(path)[1]}
    for offset in 4 * find_packet_centers(path)[1:]:  # repeated, as decoder threads could race
        path.write_bytes(content[:offset])
        _, images, error = read_video(path)
        assert error and "truncated" in error
        assert {image.tobytes() for image in images} <= expected


@pytest.mark.parametrize("offset", [10, 90, 300])
def test_reader_reads_fragments_before_cut(tmp_path, offset):
    path = write_video(tmp_path / "a.mp4", FRAMES, **CONTAINERS["fragmented.mp4"])
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(b"moof") + offset])
    frames, _, error = read_video(path)
    assert 30 <= len(frames) < 40 and "it is truncated" in error


def test_reader_reports_zero_filled_download(tmp_path):
    path = write_video(tmp_path / "a.mkv", FRAMES)
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[: size // 2].ljust(size, b"\0"))
    assert "it is truncated" in read_video(path)[2]


def test_reader_accepts_live_recording_without_duration(tmp_path):
    frames, _, error = read_video(write_video(tmp_path / "a.mkv", FRAMES, flags={"live": "1"}))
    assert (len(frames), error) == (40, None)


def test_reader_accepts_camera_trailer_after_mp4(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES[:3], flags=FASTSTART)
    path.write_bytes(path.read_bytes() + b"vendor metadata, not a box")
    frames, _, error = read_video(path)
    assert (len(frames), error) == (3, None)


def test_reader_applies_edit_list(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, timestamps=range(-15, 25), gop_size=10)
    frames, images, error = read_video(path)
    assert error is None and frames[0].time == 0
    assert_similar(images, FRAMES[15:])


def test_reader_explains_mp4_without_index(tmp_path):
    frames, _, error = read_video(truncate_file(write_video(tmp_path / "a.mp4", FRAMES)))
    assert not frames and "a.mp4: its index (the moov box) is missing" in error


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", [False, True])
def test_reader_applies_display_matrix(tmp_path, degrees, flip):
    path = write_video(
        tmp_path / "a.mov", FRAMES[:1], configure=lambda s: s.set_display_rotation(degrees, flip)
    )
    expected = np.rot90(FRAMES[0], degrees // 90)  # counter-clockwise, and flipped afterwards
    assert_similar(read_video(path)[1][0], expected[:, ::-1] if flip else expected)


def test_reader_makes_pixels_square_before_rotation(tmp_path):
    path = write_video(
        tmp_path / "a.mp4",
        FRAMES[:1],
        configure=lambda stream: stream.set_display_rotation(90),
        sample_aspect_ratio=Fraction(3, 2),
    )
    assert_similar(read_video(path)[1][0], np.rot90(Image.fromarray(FRAMES[0]).resize((96, 48))))


def test_reader_reads_odd_size(tmp_path):
    frames = make_frames(2, 63, 47)
    path = write_video(tmp_path / "a.webm", frames, "libvpx-vp9", options={"lossless": "1"})
    assert_similar(read_video(path)[1], frames)


@pytest.mark.parametrize(
    "matrix, is_full_range, bits, size, luma_weights",
    [
        (1, False, 8, (64, 48), (0.2126, 0.0722)),
        (1, True, 8, (64, 48), (0.2126, 0.0722)),
        (1, False, 10, (64, 48), (0.2126, 0.0722)),
        (6, False, 8, (1280, 16), (0.299, 0.114)),
        (6, True, 8, (64, 48), (0.299, 0.114)),
        (2, False, 8, (64, 48), (0.299, 0.114)),  # untagged
        (2, False, 8, (1280, 16), (0.2126, 0.0722)),
    ],
)
def test_reader_applies_matrix_and_range(tmp_path, matrix, is_full_range, bits, size, luma_weights):
    red, green, blue = color = np.array([30, 200, 90])
    red_weight, blue_weight = luma_weights
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    values = np.array([luma, (blue - luma) / (1 - blue_weight), (red - luma) / (1 - red_weight)])
    values *= [1, 0.5, 0.5] if is_full_range else np.array([219, 112, 112]) / 255
    values = np.round((values + [0 if is_full_range else 16, 128, 128]) * 2 ** (bits - 8))
    pixel_format = "yuv420p10le" if bits == 10 else "yuv420p"
    frame = make_flat_frame(values, pixel_format, size)
    tags = {"colorspace": matrix, "color_range": 1 + is_full_range}
    frame.colorspace, frame.color_range = tags.values()
    path = write_video(tmp_path / "a.mp4", [frame], pix_fmt=pixel_format, **tags, **LOSSLESS)
    np.testing.assert_allclose(read_video(path)[1][0][8, 8], color, atol=2)


@pytest.mark.parametrize("transfer, white", [(18, 0.75), (16, 0.58)])
def test_reader_tone_maps_hdr(tmp_path, transfer, white):
    """BT.2408 puts 26 nits, 12.8% of reference white, at 38% of either signal."""
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
    values = [(64 + 876 * level, 512, 512) for level in (0.38, white, white + 0.1)]
    frames = [make_flat_frame(value, "yuv420p10le") for value in [*values, (330, 480, 560)]]
    for frame in frames:
        for name, value in tags.items():
            setattr(frame, name, value)
    path = write_video(tmp_path / "a.mov", frames, pix_fmt="yuv420p10le", **tags, **LOSSLESS)
    grey, reference, highlight, color = (image[8, 8] for image in read_video(path)[1])
    np.testing.assert_allclose(grey, 100, atol=2)
    assert 215 < reference[0] < highlight[0] - 5 < 250
    signal = frames[-1].to_ndarray(format="rgb24")[8, 8]
    assert np.ptp(color) > 1.3 * np.ptp(signal) and color.argmax() == 0  # BT.2020 is wider


def test_reader_keeps_variable_timestamps_with_stride(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES[:5], timestamps=[0, 1, 5, 6, 30])
    frames, images, error = read_video(path, stride=2)
    assert error is None and [(f.index, f.time) for f in frames] == [(0, 0), (2, 0.5), (4, 3)]
    assert_similar(images, FRAMES[:5:2])


def test_reader_follows_size_change_in_joined_recordings(tmp_path):
    parts = FRAMES[:3], make_frames(3, 32, 80)
    content = [write_video(tmp_path / "part.ts", part).read_bytes() for part in parts]
    (tmp_path / "a.ts").write_bytes(b"".join(content))
    frames, images, error = read_video(tmp_path / "a.ts")
    assert error is None
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(6) / 10, atol=1e-6)
    assert_similar(images[3:], parts[1], 8)


@pytest.mark.parametrize("name", ["a.mp4", "cover.m4a"])
def test_reader_refuses_file_without_video_stream(tmp_path, name):
    with av.open(str(tmp_path / name), "w", "mp4") as container:
        audio = container.add_stream("aac", 8000, layout="mono")
        if name == "cover.m4a":
            cover = container.add_stream("png", width=64, height=48, pix_fmt="rgb24")
            cover.disposition = av.stream.Disposition.attached_pic
            container.mux(cover.encode(av.VideoFrame.from_ndarray(FRAMES[0])) + cover.encode())
        write_silence(container, audio, 1)
    with av.open(str(tmp_path / name)) as container:
        assert len(container.streams.video) == (name == "cover.m4a")
    assert f"{name}: it has no video stream" in read_video(tmp_path / name)[2]


@pytest.mark.parametrize(
    "name, script",
    [
        ("a.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
        ("concat:other.ts", "not a video"),
    ],
)
def test_reader_opens_no_other_file(tmp_path, monkeypatch, name, script):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts", FRAMES[:10])
    (tmp_path / name).write_text(script)
    with av.open(name) as container:  # FFmpeg's default follows the reference
        assert len(list(container.decode(video=0))) == 10
    frames, _, error = read_video((tmp_path / name).relative_to(tmp_path))
    assert not frames and "not in a supported video format" in error


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_reader_applies_pixel_limit(tmp_path, monkeypatch, name):
    path = tmp_path / name
    write_video(path, FRAMES[:2]) if name == "a.mp4" else write_animation(path, 2)
    monkeypatch.setattr(decoding, "MAX_PIXELS", 3000)
    frames, _, error = read_video(path)
    assert not frames and f"{name}: it has more than 3,000 pixels" in error


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_reader_reads_animation_and_reports_truncated_one(tmp_path, name):
    path = write_animation(tmp_path / name, duration=[50, 200] * 6)
    frames, images, error = read_video(path)
    assert error is None and [frame.time for frame in frames[:4]] == [0, 0.05, 0.25, 0.3]
    assert_similar(images, FRAMES[:12], 8)

    frames, _, error = read_video(truncate_file(path))
    assert 6 < len(frames) < 12 and f"{name}: it is damaged or truncated" in error


def test_reader_skips_damaged_frame_file_and_names_it(tmp_path):
    for index in (1, 2, 10):
        make_image(index).save(tmp_path / f"frame{index}.png")
    (tmp_path / "frame3.png").write_bytes(b"")
    frames, images, error = read_video(tmp_path)
    assert [frame.index for frame in frames] == [0, 1, 3] and "frame3.png" in error
    np.testing.assert_array_equal(images, [make_image(index) for index in (1, 2, 10)])


def test_find_videos_separates_directories_files_and_animations(tmp_path):
    for name in ("b10/0.jpg", "b10/1.png", "b9/0.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        make_image(0).save(tmp_path / name)
    write_animation(tmp_path / "a.gif", 2)
    write_video(tmp_path / "c.MOV", FRAMES[:1])
    found = [(video.path.name, len(video.frame_paths)) for video in find_videos(tmp_path)]
    assert found == [("a.gif", 0), ("b9", 1), ("b10", 2), ("c.MOV", 0)]


@given(
    st.lists(st.integers(0, 10**19), unique=True),
    st.sampled_from(["{}", "frame{}", "v1.{}", "2 a_{:03}_left"]),
)
def test_natural_key_orders_by_number(numbers, template):
    names = sorted(map(template.format, numbers), key=get_natural_key)
    assert names == [template.format(number) for number in sorted(numbers)]


def test_natural_key_orders_decimal_timestamps():
    assert sorted(["1.5", "10", "1.25", "1"], key=get_natural_key) == ["1", "1.25", "1.5", "10"]


def test_image_readers_point_to_track(tmp_path):
    video = write_video(tmp_path / "videos/a.mp4", FRAMES[:2])
    animation = write_animation(tmp_path / "a.gif", 2)
    for read, path in [(read_image, video), (read_image, animation), (find_images, video.parent)]:
        with pytest.raises(UserError, match="ocd track"):
            read(path)


@pytest.mark.slow
def test_model_does_not_import_ffmpeg():
    code = "import sys, ocd.model, ocd.data.datasets; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
