"""Gives the masks of independently encoded frames ids that persist. docs/video.md has the method.

A track is a soft mask. Each frame, it is carried along feature correspondences, and then moved
part of the way to the slot that it overlaps most. So one frame's split or merge changes no id.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment

from ocd.config.schema.constants import MAX_SLOTS
from ocd.config.validation import require_condition
from ocd.masks.components import split_masks
from ocd.masks.propagation import (
    MOTION_STD,
    compute_mean_distance,
    compute_novelty,
    compute_soft_ious,
    make_positions,
    normalize_masks,
    propagate_masks,
)

UPDATE_RATE = 0.2  # how far a track's mask moves toward its slot's in one frame
MERGED_RETENTION = 0.8  # the target of a track within another's slot, relative to its mask
MIN_PART_FRACTION = 0.008  # of the frame; a slot's disconnected part this large is tracked alone
MIN_MATCH_IOU = 0.05
MIN_TRACK_WEIGHT = 0.1  # a track is lost once its mask is below this everywhere
MAX_HIDDEN_FRAMES = 30
REIDENTIFICATION_DISTANCE = 0.15  # between the mean features of a lost track and a new one
HIDDEN_SPEED = 0.05  # of a hidden object, as a fraction of the frame's size per frame
# A frame starts a new shot if its mean distance to the previous frame is above the upper bound, or
# above both the lower bound and `CUT_FACTOR` times the recent frames'.
CUT_DISTANCE_BOUNDS = (0.14, 0.4)
CUT_FACTOR = 10
RECENT_FRAME_COUNT = 5  # more than one, since a video may repeat frames
MAX_TRACK_ID = 2**16 - 1


class VisibleTracks(NamedTuple):
    """The tracks that are the largest mask somewhere in a frame, by ascending id."""

    ids: Int[np.ndarray, " t"]
    masks: Float[np.ndarray, "t n"]  # sum to 1 over the tracks
    starts_shot: bool


@dataclass
class _TrackRecord:
    """Where and how a track was last visible."""

    mean_feature: Float[np.ndarray, " c"]
    center: Float[np.ndarray, " 2"]
    frame_index: int


class Tracker:
    """Holds the previous frame's tracks, and a record of those that were lost recently."""

    def __init__(self) -> None:
        self._frame_index = -1
        self._last_id = 0
        self._records: dict[int, _TrackRecord] = {}
        self._previous_features: Float[np.ndarray, "h w c"] | None = None
        self._recent_distances: deque[float] = deque(maxlen=RECENT_FRAME_COUNT)
        self._masks: Float[np.ndarray, "t n"] = np.zeros((0, 0), np.float32)
        self._ids: Int[np.ndarray, " t"] = np.zeros(0, int)  # 0 until a track is first visible

    def add_frame(
        self, features: Float[np.ndarray, "h w c"], attention: Float[np.ndarray, "k h w"]
    ) -> VisibleTracks:
        self._frame_index += 1
        parts = split_masks(attention, MIN_PART_FRACTION * attention[0].size)
        slots = normalize_masks(parts.reshape(len(parts), -1))
        if starts_shot := not self._continue_tracks(features, slots):
            self._masks = slots
            self._ids = np.zeros(len(slots), int)
            self._records = {}
        self._previous_features = features

        visible = np.unique(self._masks.argmax(axis=0))
        self._assign_ids(visible, features)
        visible = visible[np.argsort(self._ids[visible])]
        return VisibleTracks(self._ids[visible], normalize_masks(self._masks[visible]), starts_shot)

    def _continue_tracks(
        self, features: Float[np.ndarray, "h w c"], slots: Float[np.ndarray, "k n"]
    ) -> bool:
        """Updates the masks, or returns False if the frame starts a shot."""
        if self._previous_features is None:
            return False
        propagated, distances = propagate_masks(self._masks, self._previous_features, features)
        recent_distance = max(self._recent_distances, default=math.inf)
        # The bound keeps a small, very different object from looking like a cut.
        mean_distance = float(distances.clip(max=1).mean())
        if mean_distance > np.clip(CUT_FACTOR * recent_distance, *CUT_DISTANCE_BOUNDS):
            self._recent_distances.clear()
            return False
        self._recent_distances.append(mean_distance)

        novelty = compute_novelty(distances)
        ious = compute_soft_ious(propagated * (1 - novelty), slots)
        tracks, matches = linear_sum_assignment(ious, maximize=True)
        is_match = ious[tracks, matches] > MIN_MATCH_IOU
        tracks, matches = tracks[is_match], matches[is_match]
        # Objects that were seen apart stay apart for a while when one slot covers both.
        retained = MERGED_RETENTION * (1 - novelty) * propagated
        retained[tracks] = 0
        targets = retained * slots[matches].sum(axis=0)
        targets[tracks] = slots[matches] * (1 - retained.sum(axis=0))
        unmatched_slots = np.delete(slots, matches, axis=0)

        rates = UPDATE_RATE + (1 - UPDATE_RATE) * novelty
        masks = np.concatenate(
            [(1 - rates) * propagated + rates * targets, rates * unmatched_slots]
        )
        ids = np.pad(self._ids, (0, len(unmatched_slots)))
        peaks = masks.max(axis=1)
        kept = np.argsort(-peaks, kind="stable")[:MAX_SLOTS]
        kept = kept[peaks[kept] >= min(MIN_TRACK_WEIGHT, masks.max(axis=0).min())]
        self._masks = normalize_masks(masks[kept])
        self._ids = ids[kept]
        return True

    def _assign_ids(
        self, visible: Int[np.ndarray, " t"], features: Float[np.ndarray, "h w c"]
    ) -> None:
        """Gives each visible track without an id that of a hidden track like it, or a new one."""
        height, width, channels = features.shape
        x = features.reshape(-1, channels)
        members = (visible[:, None] == self._masks.argmax(axis=0)).astype(np.float32)
        members /= members.sum(axis=1, keepdims=True)
        centers = members @ make_positions(height, width).reshape(-1, 2)
        self._records = {
            track_id: record
            for track_id, record in self._records.items()
            if self._frame_index - record.frame_index <= MAX_HIDDEN_FRAMES + 1
        }
        for track, mean_feature, center in zip(visible, members @ x, centers, strict=True):
            record = _TrackRecord(mean_feature, center, self._frame_index)
            if not self._ids[track]:
                hidden_ids = self._records.keys() - set(self._ids[visible].tolist())
                track_id = self._find_hidden_id(record, hidden_ids, compute_mean_distance(x))
                self._ids[self._ids == track_id] = 0  # what remains of the hidden track's mask
                self._ids[track] = track_id or self._create_id()
            self._records[int(self._ids[track])] = record

    def _find_hidden_id(self, new: _TrackRecord, hidden_ids: set[int], mean_distance: float) -> int:
        """Returns the id of the most similar hidden track near `new`, or 0."""
        distances = {0: REIDENTIFICATION_DISTANCE}
        for track_id in sorted(hidden_ids):
            hidden = self._records[track_id]
            max_distance = 2 * MOTION_STD + HIDDEN_SPEED * (new.frame_index - hidden.frame_index)
            if np.linalg.norm(new.center - hidden.center) <= max_distance:
                squared_distance = np.square(new.mean_feature - hidden.mean_feature).sum()
                distances[track_id] = squared_distance / mean_distance
        return min(distances, key=distances.__getitem__)

    def _create_id(self) -> int:
        self._last_id += 1
        require_condition(
            self._last_id <= MAX_TRACK_ID,
            f"The video has over {MAX_TRACK_ID:,} tracks by its frame {self._frame_index}. Split "
            "it, or lower --slots.",
        )
        return self._last_id
