"""Splits soft masks into connected components, and measures those as sparse matrices."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image
from scipy import ndimage, sparse

MAX_COMPONENT_COUNT = 128  # of one set of masks; the smaller components are dropped
MIN_MARGIN = 1e-6  # so that a pixel where two masks tie is still inside its component

Box = tuple[int, int, int, int]  # x, y, width and height


@dataclass(frozen=True)
class Components:
    """The connected regions in which one soft mask is the largest."""

    labels: Int[np.ndarray, "y x"]  # the component's index plus 1, or 0 where it was dropped
    margins: Float[np.ndarray, "y x"]  # the largest mask's lead over the second

    @property
    def count(self) -> int:
        return int(self.labels.max())

    def compute_membership(self) -> sparse.csr_array:
        """Returns a binary matrix [components, pixels]."""
        return make_one_hot(self.labels.ravel(), self.count + 1)[1:]

    def resize_component(
        self, index: int, size: tuple[int, int]
    ) -> tuple[Box, Bool[np.ndarray, "height width"]] | None:
        """Returns a component's box and its mask within it, in an image of `size`, or None if it
        covers no pixel there. The border is interpolated where the margin changes sign.
        """
        is_inside = self.labels == index + 1
        signed_margins = Image.fromarray(np.where(is_inside, self.margins, -self.margins))
        scales = np.tile(np.divide(size, is_inside.shape)[::-1], 2)
        # Interpolation reaches less than one grid pixel beyond the component.
        corners = np.add(Image.fromarray(is_inside).getbbox() or (), [-1, -1, 1, 1]) * scales
        left, top = np.floor(corners[:2]).clip(0).astype(int).tolist()
        right, bottom = np.minimum(np.ceil(corners[2:]), size[::-1]).astype(int).tolist()
        source_box = np.minimum([left, top, right, bottom] / scales, signed_margins.size * 2)
        resized = signed_margins.resize(
            (right - left, bottom - top), Image.Resampling.BILINEAR, tuple(source_box)
        )
        mask = np.asarray(resized) > 0
        if not (tight_corners := Image.fromarray(mask).getbbox()):
            return None
        x0, y0, x1, y1 = tight_corners
        return (left + x0, top + y0, x1 - x0, y1 - y0), mask[y0:y1, x0:x1].copy()


def find_components(masks: Float[np.ndarray, "k y x"], min_area: float) -> Components:
    """Returns the 8-connected components with at least `min_area` pixels, largest first."""
    slot_labels = masks.argmax(axis=0)
    labels = np.zeros(slot_labels.shape, np.int32)
    for slot in np.unique(slot_labels):
        is_slot = slot_labels == slot
        labels[is_slot] = labels.max() + ndimage.label(is_slot, np.ones((3, 3)))[0][is_slot]
    areas = np.bincount(labels.ravel())
    kept = np.argsort(-areas, kind="stable")[:MAX_COMPONENT_COUNT]
    kept = kept[areas[kept] >= max(min_area, 1)]
    new_labels = np.zeros(len(areas), np.int32)
    new_labels[kept] = 1 + np.arange(len(kept))

    others = np.where(np.arange(len(masks))[:, None, None] == slot_labels, 0, masks)
    margins = masks.max(axis=0) - others.max(axis=0) + MIN_MARGIN
    return Components(new_labels[labels], margins.astype(np.float32))


def split_masks(masks: Float[np.ndarray, "k y x"], min_area: float) -> Float[np.ndarray, "m y x"]:
    """Divides each mask among its components of at least `min_area` pixels, by the nearest one.

    A mask that is nowhere the largest is dropped.
    """
    slot_labels = masks.argmax(axis=0)
    parts = []
    for slot in np.unique(slot_labels):
        labels, _ = ndimage.label(slot_labels == slot, np.ones((3, 3)))
        large_labels = 1 + np.flatnonzero(np.bincount(labels.ravel())[1:] >= min_area)
        if len(large_labels) < 2:
            parts.append(masks[slot])
            continue
        nearest_indices = ndimage.distance_transform_edt(
            ~np.isin(labels, large_labels), return_distances=False, return_indices=True
        )
        parts += [masks[slot] * (labels[*nearest_indices] == label) for label in large_labels]
    return np.stack(parts)


def make_one_hot(labels: Int[np.ndarray, " n"], count: int) -> sparse.csr_array:
    """Returns a binary matrix [count, n]."""
    entries = np.ones(len(labels), np.float32), (labels, np.arange(len(labels)))
    return sparse.csr_array(entries, shape=(count, len(labels)))


def compute_coverage(
    membership: sparse.csr_array, size: tuple[int, int], grid: tuple[int, int]
) -> sparse.csr_array:
    """Returns the fraction of each patch of `grid` that each region covers, [regions, patches].

    `membership` is over the pixels of an image of `size`, which is at least `grid`.
    """
    y, x = (np.arange(length) * count // length for length, count in zip(size, grid, strict=True))
    patches = make_one_hot((y[:, None] * grid[1] + x).ravel(), grid[0] * grid[1])
    return (membership @ patches.T).multiply(1 / patches.sum(axis=1)).tocsr()


def compute_ious(intersections: Float[np.ndarray, "m n"], *areas: np.ndarray) -> np.ndarray:
    """Returns the IoU of each pair, given the `areas` of the m rows and of the n columns."""
    return intersections / (np.add.outer(*areas) - intersections).clip(1e-6)
