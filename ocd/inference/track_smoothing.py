"""Corrects each frame's tracks with those of the following frames.

The tracker needs a few frames to separate two objects, and its first frame has only that frame's
slots. Carrying the later masks backward gives those frames the same result.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ocd.config.schema.constants import MAX_SLOTS
from ocd.inference.tracker import VisibleTracks
from ocd.masks.propagation import compute_novelty, normalize_masks, propagate_masks

WINDOW_SIZE = 24  # frames that are buffered
MIN_LOOKAHEAD = 8  # later frames that each frame is corrected with, unless the video ends
FUTURE_WEIGHT = 0.9


class TrackedFrame(NamedTuple):
    features: Float[np.ndarray, "h w c"]
    tracks: VisibleTracks


def smooth_tracks(frames: Iterable[TrackedFrame]) -> Iterator[VisibleTracks]:
    window: list[TrackedFrame] = []
    for frame in frames:
        if len(window) == WINDOW_SIZE:
            yield from _smooth_window(window)[:-MIN_LOOKAHEAD]
            window = window[-MIN_LOOKAHEAD:]
        window.append(frame)
    if window:
        yield from _smooth_window(window)


def _smooth_window(frames: Sequence[TrackedFrame]) -> list[VisibleTracks]:
    smoothed = [frames[-1]]
    for frame in frames[-2::-1]:
        following = smoothed[-1]
        smoothed.append(frame if following.tracks.starts_shot else _blend_frames(frame, following))
    return [frame.tracks for frame in reversed(smoothed)]


def _blend_frames(frame: TrackedFrame, following: TrackedFrame) -> TrackedFrame:
    propagated, distances = propagate_masks(
        following.tracks.masks, following.features, frame.features
    )
    weights = FUTURE_WEIGHT * (1 - compute_novelty(distances))
    ids = np.union1d(frame.tracks.ids, following.tracks.ids)
    masks = np.zeros((len(ids), len(weights)), np.float32)
    masks[np.searchsorted(ids, frame.tracks.ids)] = (1 - weights) * frame.tracks.masks
    masks[np.searchsorted(ids, following.tracks.ids)] += weights * propagated
    visible = np.unique(masks.argmax(axis=0))[:MAX_SLOTS]
    tracks = frame.tracks._replace(ids=ids[visible], masks=normalize_masks(masks[visible]))
    return frame._replace(tracks=tracks)
