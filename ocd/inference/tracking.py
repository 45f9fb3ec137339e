"""Runs a `Tracker` over frames, which threads encode ahead of it and post-process behind it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image
from scipy import sparse

from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.data.videos import iterate_until_error
from ocd.errors import UserError
from ocd.inference.objectness import ImageFeatures
from ocd.inference.scene_encoder import Partition, SceneEncoder, load_pixels
from ocd.inference.track_smoothing import TrackedFrame, smooth_tracks
from ocd.inference.tracked_scene import TrackedScene
from ocd.inference.tracker import Tracker, VisibleTracks
from ocd.masks.options import MaskOptions
from ocd.masks.propagation import compute_soft_ious, normalize_masks

MAX_THREAD_COUNT = 8  # of each stage, which bounds the frames that are buffered


class _EncodedFrame(NamedTuple):
    pixels: UInt8[np.ndarray, "H W 3"]  # the model's input
    size: tuple[int, int]  # the frame's own height and width
    features: ImageFeatures
    partition: Partition


def track_frames(
    encoder: SceneEncoder, frames: Iterable[Image.Image], masking: MaskOptions, seed: int
) -> Iterator[TrackedScene]:
    """Yields one scene for each of `frames`, which have one size.

    A `UserError` from `frames` is raised after the scenes of the frames before it.
    """

    def encode_frame(frame: Image.Image) -> _EncodedFrame:
        (pixels,), size = load_pixels([frame], masking.resolution)
        features, (partition,) = encoder.encode_partitions(pixels, masking, seed, [masking.slots])
        merged = replace(masking, refine=False).postprocess_masks(
            partition.attention, features.features, None
        )
        return _EncodedFrame(pixels, size, features, partition._replace(attention=merged))

    errors: list[str] = []
    tracker = Tracker()
    pending: deque[_EncodedFrame] = deque()  # tracked, but not smoothed yet

    def track_frame(frame: _EncodedFrame) -> TrackedFrame:
        pending.append(frame)
        features = frame.features.features
        return TrackedFrame(features, tracker.add_frame(features, frame.partition.attention))

    thread_count = min(THREAD_COUNT, MAX_THREAD_COUNT)
    encoded = map_with_prefetch(encode_frame, iterate_until_error(frames, errors), thread_count)
    pairs = ((pending.popleft(), tracks) for tracks in smooth_tracks(map(track_frame, encoded)))
    yield from map_with_prefetch(lambda pair: _build_scene(*pair, masking), pairs, thread_count)
    if errors:
        raise UserError(errors[0])


def _build_scene(frame: _EncodedFrame, tracks: VisibleTracks, masking: MaskOptions) -> TrackedScene:
    """Each track takes the vector and the state of the slot that it overlaps most."""
    slots, attention, state = frame.partition
    ious = compute_soft_ious(tracks.masks, attention.reshape(len(attention), -1))
    masks = normalize_masks(tracks.masks**2)  # propagation blurs them
    coverage = sparse.csr_array(masks)
    masks = masks.reshape(-1, *frame.features.grid)
    return TrackedScene(
        slots=slots[ious.argmax(axis=1)],
        attention=replace(masking, merge=False).postprocess_masks(masks, None, frame.pixels),
        state=state[ious.argmax(axis=1)],
        size=frame.size,
        track_ids=tracks.ids.astype(np.uint16),
        scores=frame.features.compute_objectness(coverage, ious.max(axis=1)),
        embeddings=frame.features.compute_embeddings(coverage),
    )
