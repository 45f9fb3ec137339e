"""One frame of a video, as the readers of all formats yield it."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

DEFAULT_FRAME_DURATION = 1 / 24  # in seconds, for frames that declare none


@dataclass(frozen=True)
class Frame:
    index: int  # in the source, from 0
    time: float | None  # of presentation, in seconds; None in a directory of frames
    duration: float  # in seconds
    load_image: Callable[[], Image.Image]  # returns RGB as displayed; any thread may call it


def describe_damage(name: object, cause: str, frame_count: int) -> str:
    """Returns the error message for a video of which `frame_count` frames could be decoded."""
    return (
        f"Cannot read all of {name}: {cause}. {frame_count} frame(s) are readable. Copy or "
        "download it again, or remove it."
    )
