"""Tracks videos and writes the results, in memory that does not grow with their length.

Frames are converted, and masks and overlays rendered, on threads around the model's own.
"""

import logging
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from ocd.config.validation import require_condition
from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.data.video_frame import Frame
from ocd.data.videos import Video, iterate_until_error, read_frames
from ocd.errors import UserError
from ocd.inference.tracked_scene import TrackedScene
from ocd.model import Model
from ocd.outputs.images import serialize_image
from ocd.outputs.track_directory import TABLE_NAME, TrackDirectory, get_overlay_name
from ocd.outputs.track_table import Row, TrackTableWriter
from ocd.outputs.video_writer import VideoWriter
from ocd.runtime import distributed
from ocd.visualization.track_overlay import render_track_mask, render_track_overlay

MAX_OVERLAY_SIZE = 960  # of the long side, in pixels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Preview:
    """What is kept of a frame while the tracker reads ahead."""

    index: int
    time: float | None
    duration: float
    image: Image.Image  # at the overlay's size


def track_videos(
    model: Model,
    videos: dict[str, Video],
    output_directory: Path,
    overwrite: bool = False,
    stride: int = 1,
    **options: Any,
) -> None:
    """Writes `masks/<name>/<frame>.png`, `overlays/<name>.mp4` and `tracks.parquet`.

    An unreadable video does not stop the others, and all of them are named at the end. `options`
    are passed to `Model.track`.
    """
    require_condition(
        (host_count := distributed.get_process_count()) == 1,
        f"ocd track writes one {TABLE_NAME}, so it runs on one host, not {host_count}. Unset "
        "OCD_CLUSTER and OCD_COORDINATOR, and give each host its own videos and --out.",
    )
    model.resolve_masking(**options)  # raises for an invalid option, before any file is written
    directory = TrackDirectory(output_directory, videos, overwrite, stride)
    errors: list[str] = []
    frame_count = 0
    table = None
    with ExitStack() as stack:
        progress_bar = stack.enter_context(tqdm(unit="frame", disable=None))
        for name, video in videos.items():
            progress_bar.set_description(name)
            frames = iterate_until_error(_track_video(model, video, stride, options), errors)
            for rows in stack.enter_context(closing(_write_video(directory, name, frames, stride))):
                if table is None:
                    path = stack.enter_context(directory.outputs.stage_file(TABLE_NAME))
                    table = TrackTableWriter(path, len(rows[0]["embedding"]))
                    stack.enter_context(closing(table))
                table.add_rows(rows)
                frame_count += 1
                progress_bar.update()
    if frame_count:
        log.info("Wrote the tracks of %d frames to %s", frame_count, output_directory)
    if errors:
        heading = f"{len(errors)} of {len(videos)} video(s) could not be read completely:"
        raise UserError(errors[0] if len(videos) == 1 else "\n  ".join([heading, *errors]))


def _track_video(
    model: Model, video: Video, stride: int, options: dict[str, Any]
) -> Iterator[tuple[_Preview, TrackedScene]]:
    pending: deque[_Preview] = deque()

    def read_images() -> Iterator[Image.Image]:
        for preview, image in read_frames(video, stride, _attach_preview):
            pending.append(preview)
            yield image

    for scene in model.track(read_images(), **options):
        yield pending.popleft(), scene


def _attach_preview(frame: Frame, image: Image.Image) -> tuple[_Preview, Image.Image]:
    # An integer factor takes a fraction of the time of `resize`.
    reduced = image.reduce(-(-max(image.size) // MAX_OVERLAY_SIZE))
    return _Preview(frame.index, frame.time, frame.duration, reduced), image


def _write_video(
    directory: TrackDirectory,
    name: str,
    frames: Iterator[tuple[_Preview, TrackedScene]],
    stride: int,
) -> Generator[list[Row]]:
    """Writes the masks and the overlay of one video, and yields each frame's table rows."""

    def write_mask(
        task: tuple[str, _Preview, TrackedScene],
    ) -> tuple[_Preview, Image.Image, list[Row]]:
        mask_name, preview, scene = task
        directory.outputs.write_file(mask_name, serialize_image(render_track_mask(scene.labels)))
        frame_columns = {"video": name, "frame": preview.index, "time": preview.time}
        rows = [frame_columns | row for row in describe_tracks(scene)]
        return preview, render_track_overlay(preview.image, scene.labels), rows

    tasks = ((directory.reserve_mask(name, p.index), p, scene) for p, scene in frames)
    writer = None
    with ExitStack() as stack:
        for preview, overlay, rows in map_with_prefetch(write_mask, tasks, THREAD_COUNT):
            if writer is None:
                path = stack.enter_context(directory.outputs.stage_file(get_overlay_name(name)))
                writer = stack.enter_context(closing(VideoWriter(path, overlay.size)))
            time = preview.index * preview.duration if preview.time is None else preview.time
            writer.write_frame(overlay, time, stride * preview.duration)
            yield rows


def describe_tracks(scene: TrackedScene) -> Iterator[Row]:
    """Yields the id, box, area, score and embedding of each track that has a pixel."""
    for slot in np.argsort(scene.track_ids):
        track_id = int(scene.track_ids[slot])
        mask = scene.labels == track_id
        if area := np.count_nonzero(mask):
            (left, right), (top, bottom) = (np.flatnonzero(mask.any(a))[[0, -1]] for a in (0, 1))
            yield {
                "track_id": track_id,
                "box": [left, top, right + 1 - left, bottom + 1 - top],
                "area": area,
                "score": float(scene.scores[slot]),
                "embedding": np.array(scene.embeddings[slot], np.float32),
            }
