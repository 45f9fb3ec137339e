"""Finds scored objects among the connected components of masks at several slot counts."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image
from scipy import sparse

from ocd.data.memory_budget import reserve_memory
from ocd.inference.detected_object import DetectedObject
from ocd.inference.objectness import ImageFeatures
from ocd.inference.scene_encoder import SceneEncoder, load_pixels
from ocd.masks.components import compute_coverage, compute_ious, find_components
from ocd.masks.options import MaskOptions, get_max_slot_count
from ocd.masks.refine import get_refined_size
from ocd.masks.resize import upsample_masks

SLOT_FACTORS = (0.3, 0.6, 1, 2, 3)  # few slots keep large objects whole, and many find small ones
MIN_AREA_FRACTION = 0.0005  # of the image; a component must also cover one patch
MAX_IOU = 0.5  # of two objects
MAX_OBJECT_COUNT = 100


def detect_objects(
    encoder: SceneEncoder, image: Image.Image, masking: MaskOptions, seed: int
) -> list[DetectedObject]:
    """Returns the objects of `image`, by decreasing score."""
    (pixels,), image_size = load_pixels([image], masking.resolution)
    max_count = get_max_slot_count(encoder.config, encoder.backbone_shape, masking)
    slot_counts = sorted(
        {min(max(round(factor * masking.slots), 2), max_count) for factor in SLOT_FACTORS}
    )
    with reserve_memory():
        features, encodings = encoder.encode_partitions(pixels, masking, seed, slot_counts)
        mask_size = get_refined_size(features.grid, pixels.shape[:2])
        partitions = (
            upsample_masks(
                masking.postprocess_masks(encoding.attention, features.features, pixels), mask_size
            )
            for encoding in encodings
        )
        return select_objects(features, partitions, image_size)


def select_objects(
    features: ImageFeatures,
    partitions: Iterable[Float[np.ndarray, "k y x"]],
    image_size: tuple[int, int],
) -> list[DetectedObject]:
    """Returns the best components of `partitions`, which are soft masks of one size."""
    min_fraction = max(MIN_AREA_FRACTION, 1 / np.prod(features.grid))
    component_sets = [find_components(masks, min_fraction * masks[0].size) for masks in partitions]
    candidates = [
        (components, index) for components in component_sets for index in range(components.count)
    ]
    if not candidates:
        return []
    membership = sparse.vstack(
        [components.compute_membership() for components in component_sets], "csr"
    )
    areas = membership.sum(axis=1)
    ious = compute_ious((membership @ membership.T).toarray(), areas, areas)
    coverage = compute_coverage(membership, component_sets[0].labels.shape, features.grid)
    stability = _compute_stability(ious, [components.count for components in component_sets])
    scores = features.compute_objectness(coverage, stability)
    embeddings = features.compute_embeddings(coverage)

    objects = []
    for candidate in suppress_non_maxima(scores, ious)[:MAX_OBJECT_COUNT]:
        components, index = candidates[candidate]
        if resized := components.resize_component(index, image_size):
            score = float(scores[candidate])
            objects.append(DetectedObject(*resized, score, embeddings[candidate], image_size))
    return objects


def _compute_stability(
    ious: Float[np.ndarray, "n n"], component_counts: Sequence[int]
) -> Float[np.ndarray, " n"]:
    """Returns each component's best IoU in a partition, averaged over the partitions."""
    blocks = np.split(ious, np.cumsum(component_counts)[:-1], axis=1)
    return np.mean([block.max(axis=1, initial=0) for block in blocks], axis=0)


def suppress_non_maxima(
    scores: Float[np.ndarray, " n"], ious: Float[np.ndarray, "n n"]
) -> list[int]:
    """Returns indices by decreasing score, without those that overlap an earlier one."""
    kept: list[int] = []
    for index in np.argsort(-scores, kind="stable").tolist():
        if not (ious[index, kept] > MAX_IOU).any():
            kept.append(index)
    return kept
