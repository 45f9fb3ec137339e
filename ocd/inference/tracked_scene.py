"""One frame of `Model.track`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, UInt16

from ocd.scene import Scene


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrackedScene(Scene):
    """A frame's scene, whose `labels` are track ids that persist from frame to frame.

    `at` and the edits take slot indices, as in any scene. Slot `i` has the id `track_ids[i]`.

    Example:
        >>> for scene in model.track("clip.mp4"):
        ...     mask = scene.labels == 3
    """

    track_ids: UInt16[np.ndarray, " k"]
    scores: Float[np.ndarray, " k"]  # objectness, from 0 to 1
    embeddings: Float[np.ndarray, "k d"]  # of unit norm, comparable with those of `Model.detect`

    @cached_property
    def labels(self) -> UInt16[np.ndarray, "H W"]:
        """The track id at each pixel."""
        return self.track_ids[self._slot_labels]
