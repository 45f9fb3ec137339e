"""Scores and describes regions of an image. docs/objects.md explains the cues."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.special import expit


class CueWeights(NamedTuple):
    distinctness: float
    stability: float
    border_contact: float
    top_contact: float
    log_area: float
    bias: float


# Rounded logistic regressions of whether a region's box matches an object of COCO's train2017. The
# biases are higher than fitted, since COCO annotates only 80 kinds of object.
CENTERED_WEIGHTS = CueWeights(10, 4, -1.5, -1.5, 0.4, -11)
UNCENTERED_WEIGHTS = CueWeights(4.5, 3.5, -3, 0, 0.7, -5)
# A plain background is as distinct as its object, but covers over half of the border.
SURROUND_WEIGHT = -20
SPAN_WEIGHT = -3  # a sky, a wall or a floor reaches from the left edge to the right
MAX_DISTINCTNESS = 1.5  # so that the other cues still rank the regions on a plain background


@dataclass(frozen=True)
class ImageFeatures:
    """One image's patch vectors, which score and describe its regions."""

    features: Float[np.ndarray, "h w c"]  # the slot module's input
    descriptors: Float[np.ndarray, "h w d"]  # the backbone's most semantic output
    is_centered: bool  # whether the training set's mean was subtracted from `features`

    @property
    def grid(self) -> tuple[int, int]:
        height, width, _ = self.features.shape
        return height, width

    def compute_objectness(
        self, coverage: sparse.csr_array, stability: Float[np.ndarray, " n"]
    ) -> Float[np.ndarray, " n"]:
        """Returns a score from 0 to 1 for each region of `coverage`, [n, patches]."""
        weights = CENTERED_WEIGHTS if self.is_centered else UNCENTERED_WEIGHTS
        areas = coverage.mean(axis=1).clip(1e-9)
        patch_indices = np.arange(coverage.shape[1]).reshape(self.grid)
        top, bottom, left, right = (
            coverage[:, edge].toarray()
            for edge in (*patch_indices[[0, -1]], *patch_indices.T[[0, -1]])
        )
        border_fractions = np.concatenate([top, bottom, left, right], axis=1).mean(axis=1)
        return expit(
            weights.distinctness * self._compute_distinctness(coverage)
            + weights.stability * stability
            + weights.border_contact * border_fractions / np.sqrt(areas)
            + SURROUND_WEIGHT * (border_fractions - 0.5).clip(0)
            + SPAN_WEIGHT * np.minimum(left.max(axis=1), right.max(axis=1))
            + weights.top_contact * top.mean(axis=1)
            + weights.log_area * np.log(areas)
            + weights.bias
        )

    def compute_embeddings(self, coverage: sparse.csr_array) -> Float[np.ndarray, "n d"]:
        """Returns the mean descriptor of each region of `coverage`, at unit norm."""
        sums = coverage @ self.descriptors.reshape(coverage.shape[1], -1)
        return normalize_vectors(sums).astype(np.float32)

    def _compute_distinctness(self, coverage: sparse.csr_array) -> Float[np.ndarray, " n"]:
        """Returns the mean cosine distance from a region's mean to the patches outside it."""
        x = normalize_vectors(self.features.reshape(coverage.shape[1], -1))
        inside_sums = coverage @ x
        outside_areas = len(x) - coverage.sum(axis=1)
        outside_means = (x.sum(axis=0) - inside_sums) / outside_areas.clip(1)[:, None]
        distances = 1 - (normalize_vectors(inside_sums) * outside_means).sum(axis=1)
        if not self.is_centered:  # an offset shrinks all distances, so divide by their mean
            distances /= max(1 - (x.mean(axis=0) ** 2).sum(), 1e-3)
        return np.where(outside_areas >= 1, distances.clip(max=MAX_DISTINCTNESS), 0)


def normalize_vectors(x: Float[np.ndarray, "*b c"]) -> Float[np.ndarray, "*b c"]:
    return x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-12)
