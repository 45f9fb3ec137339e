"""Options of mask inference: slot count, input resolution, merging and refinement."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8
from ml_collections import ConfigDict

from ocd.config.validation import MAX_RESOLUTION, MAX_SLOTS, check_integer, require_condition
from ocd.masks.merge import merge_slots
from ocd.masks.refine import NEIGHBOR_OFFSETS, UPSAMPLING_FACTOR, refine_masks

# `slots="auto"` starts with this multiple of the trained slot count, so every object gets a slot.
AUTO_SLOT_FACTOR = 1.5
# Slots times mask pixels, for a square image. Inference keeps a few float32 copies, and an image
# may be three times as wide as high.
MAX_MASK_VALUES = 2**25

BackboneShape = tuple[int, int, int]  # of the features of a square image of `data.size`


@dataclass(frozen=True)
class MaskOptions:
    slots: int
    merge: bool
    resolution: int  # shorter edge of the model's input, in pixels
    refine: bool

    def postprocess_masks(
        self,
        masks: Float[np.ndarray, "k h w"],
        features: Float[np.ndarray, "h w c"] | None,
        image: UInt8[np.ndarray, "H W 3"] | None,
    ) -> Float[np.ndarray, "k y x"]:
        """Returns `masks` after merging (needs `features`) and refinement (needs `image`)."""
        if self.merge:
            assert features is not None
            masks = merge_slots(masks, features)
        if self.refine:
            assert image is not None
            masks = refine_masks(masks, image)
        return masks


def resolve_mask_options(
    config: ConfigDict,
    backbone_shape: BackboneShape,
    slots: int | str | None = None,
    resolution: int | None = None,
    refine: bool | None = None,
) -> MaskOptions:
    """Returns the config's mask options, overridden by each argument that is not None."""
    trained_count = config.slots.count
    size = config.data.size
    count: Any = trained_count if slots is None else slots
    if slots == "auto":
        count = min(int(AUTO_SLOT_FACTOR * trained_count), MAX_SLOTS)
    check_integer("slots", count, 1, MAX_SLOTS)
    if resolution is not None:
        check_integer("resolution", resolution, size, max(size, MAX_RESOLUTION))
    options = MaskOptions(
        slots=count,
        merge=slots == "auto",
        resolution=resolution or config.inference.resolution or size,
        refine=config.inference.refine if refine is None else bool(refine),
    )
    check_mask_size(config, backbone_shape, options)
    return options


def check_mask_size(
    config: ConfigDict, backbone_shape: BackboneShape, options: MaskOptions
) -> None:
    """Raises `UserError` if the soft masks would exceed `MAX_MASK_VALUES` and the trained size."""
    limit = _get_max_mask_values(config, backbone_shape)
    pixel_count = _count_mask_pixels(config, backbone_shape, options)
    require_condition(
        options.slots * pixel_count <= limit,
        f"slots={options.slots} at resolution={options.resolution} needs too much memory: this "
        f"model's masks would have {options.slots * pixel_count:,} values, and the limit is "
        f"{limit:,}. Use at most {limit // pixel_count} slots, or a lower resolution.",
    )


def get_max_slot_count(
    config: ConfigDict, backbone_shape: BackboneShape, options: MaskOptions
) -> int:
    """Returns the most slots whose refined masks fit the limit, and at least `options.slots`."""
    pixel_count = _count_mask_pixels(config, backbone_shape, replace(options, refine=True))
    slot_count = _get_max_mask_values(config, backbone_shape) // pixel_count
    return max(min(slot_count, MAX_SLOTS), options.slots)


def _get_max_mask_values(config: ConfigDict, backbone_shape: BackboneShape) -> int:
    trained = MaskOptions(config.slots.count, False, config.data.size, False)
    return max(MAX_MASK_VALUES, trained.slots * _count_mask_pixels(config, backbone_shape, trained))


def estimate_encode_bytes(
    config: ConfigDict, backbone_shape: BackboneShape, options: MaskOptions, aspect_ratio: float
) -> int:
    """Returns the approximate peak memory of encoding one image."""
    value_count = backbone_shape[-1] * _count_patches(config, backbone_shape, options.resolution)
    neighbor_count = len(NEIGHBOR_OFFSETS) if options.refine else 0
    value_count += (options.slots + neighbor_count) * _count_mask_pixels(
        config, backbone_shape, options
    )
    return int(value_count * aspect_ratio) * 4 * 4  # four float32 copies


def _count_patches(config: ConfigDict, backbone_shape: BackboneShape, resolution: int) -> int:
    return math.ceil(backbone_shape[0] * resolution / config.data.size) ** 2


def _count_mask_pixels(
    config: ConfigDict, backbone_shape: BackboneShape, options: MaskOptions
) -> int:
    pixel_count = _count_patches(config, backbone_shape, options.resolution)
    return (
        min(UPSAMPLING_FACTOR**2 * pixel_count, options.resolution**2)
        if options.refine
        else pixel_count
    )
