"""Finds videos, and streams the frames of a video file, an animated image or a directory."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from ocd.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, read_image, walk_images
from ocd.data.prefetch import map_with_prefetch
from ocd.data.video_animation import decode_animation, is_animation
from ocd.data.video_frame import DEFAULT_FRAME_DURATION, Frame
from ocd.errors import UserError

ANIMATION_SUFFIXES = re.compile(r"\.(a?png|avif|gif|webp)", re.I)
INPUT_SUFFIXES = re.compile(rf"{IMAGE_SUFFIXES.pattern}|{VIDEO_SUFFIXES.pattern}|\.apng", re.I)
MAX_STRIDE = 1_000_000
READ_THREAD_COUNT = 2
MAX_LISTED_ERRORS = 5


@dataclass(frozen=True)
class Video:
    path: Path  # a file, or the directory of `frame_paths`
    frame_paths: tuple[Path, ...] = ()  # in natural order

    @property
    def files(self) -> tuple[Path, ...]:
        return self.frame_paths or (self.path,)

    def get_frame_name(self, index: int) -> str:
        """Returns a frame file's stem, or else the index with five digits, as DAVIS has them."""
        return self.frame_paths[index].stem if self.frame_paths else f"{index:05}"


def find_videos(path: Path) -> list[Video]:
    """Returns the file `path`, or else the videos at any depth under it, in natural order.

    The still images of each directory are the frames of one video.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if not path.is_dir():
        return [Video(path)]
    videos, frame_paths = [], defaultdict(list)
    for file in walk_images(path, (), INPUT_SUFFIXES):
        is_animated = ANIMATION_SUFFIXES.fullmatch(file.suffix) and is_animation(file)
        if IMAGE_SUFFIXES.fullmatch(file.suffix) and not is_animated:
            frame_paths[file.parent].append(file)
        else:
            videos.append(Video(file))
    for directory, files in frame_paths.items():
        files.sort(key=lambda file: get_natural_key(file.stem))
        videos.append(Video(directory, tuple(files)))
    if not videos:
        raise UserError(
            f"There are no videos or frames in {path} or its subdirectories. Give a video file, an "
            "animated image or a directory of frames."
        )
    return sorted(videos, key=lambda video: get_natural_key(str(video.path)))


def get_natural_key(name: str) -> list[tuple[str, float]]:
    """Returns a sort key by which `frame2` precedes `frame10`, and `1.25` precedes `1.5`.

    Only a name that is one decimal number, such as a timestamp, is read as a fraction.
    """
    if re.fullmatch(r"\d+(\.\d+)?", name):
        return [("", float(name) if "." in name else int(name))]
    parts = re.findall(r"(\D*)(\d*)", name.casefold())
    return [(text, int(digits) if digits else -1) for text, digits in parts]


def decode_frames(video: Video) -> Iterator[Frame]:
    """Yields the readable frames. Raises `UserError` after them if the file is damaged."""
    path = video.path
    if video.frame_paths:
        for index, frame_path in enumerate(video.frame_paths):
            yield Frame(index, None, DEFAULT_FRAME_DURATION, partial(read_image, frame_path))
    elif is_animation(path):
        yield from decode_animation(path)
    elif IMAGE_SUFFIXES.fullmatch(path.suffix):
        read_image(path)  # raises if it is damaged
        raise UserError(
            f"{path} is a still image. Give a directory of frames, or use `ocd segment`."
        )
    else:
        from ocd.data.video_file import decode_video_file

        yield from decode_video_file(path)


def read_frames[T](
    video: Video, stride: int, convert: Callable[[Frame, Image.Image], T]
) -> Iterator[T]:
    """Yields `convert(frame, image)` of every `stride`-th frame, computed ahead on threads.

    Raises:
        UserError: After all readable frames, if any are damaged or missing.
    """
    errors: list[str] = []

    def load_frame(frame: Frame) -> T | UserError:
        try:
            image = frame.load_image()
        except UserError as error:
            return error
        return convert(frame, image)

    frames = (frame for frame in decode_frames(video) if frame.index % stride == 0)
    for result in map_with_prefetch(
        load_frame, iterate_until_error(frames, errors), READ_THREAD_COUNT
    ):
        if isinstance(result, UserError):
            errors.append(str(result))
        else:
            yield result
    if errors := list(dict.fromkeys(errors)):
        overflow_count = len(errors) - MAX_LISTED_ERRORS
        overflow = [f"... and {overflow_count} more in {video.path}"] if overflow_count > 0 else []
        raise UserError("\n  ".join([*errors[:MAX_LISTED_ERRORS], *overflow]))


def iterate_until_error[T](items: Iterable[T], errors: list[str]) -> Iterator[T]:
    """Appends a `UserError` to `errors` and stops, so that `map_with_prefetch` loses no result."""
    error_type = UserError  # an unfinished generator is closed at exit, after globals are cleared
    try:
        yield from items
    except error_type as error:
        errors.append(str(error))
