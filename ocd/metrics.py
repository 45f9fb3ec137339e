"""Scores on plain arrays, for any method's masks, slots and images. See docs/evaluation.md."""

import numpy as np
from jaxtyping import Bool, Int

from ocd.config.validation import require_condition
from ocd.data.transforms import renumber_labels
from ocd.evaluation.image_quality.dinov2_features import Dinov2
from ocd.evaluation.image_quality.fidelity import (
    frechet_distance,
    inception_score,
    kernel_distance,
    mse,
    psnr,
    ssim,
)
from ocd.evaluation.probes import match_slots, probe
from ocd.evaluation.segmentation.protocol import GroundTruth, Scores, score_image
from ocd.evaluation.video.scores import Frame, score_video

__all__ = [
    "Dinov2",
    "frechet_distance",
    "inception_score",
    "kernel_distance",
    "match_slots",
    "mse",
    "probe",
    "psnr",
    "segmentation",
    "ssim",
    "video_segmentation",
]


def segmentation(
    true: Int[np.ndarray, "h w"],
    predicted: Int[np.ndarray, "h w"],
    classes: Int[np.ndarray, "h w"] | None = None,
    overlap: Bool[np.ndarray, "h w"] | None = None,
) -> Scores:
    """Returns one image's segmentation metrics, in percent.

    Args:
        true: The ground-truth instance mask, in which 0 is the background.
        predicted: The predicted label mask.
        classes: The ground-truth class mask, in which 0 is the background.
        overlap: True on pixels that are void, or covered by several instances.

    Example:
        >>> segmentation(true, scene.labels)["fg_ari"]
    """
    masks = _check_masks([true, predicted, classes, overlap], ["height", "width"])
    void = np.zeros(masks[0].shape, bool) if overlap is None else np.asarray(overlap, bool)
    class_mask = None if classes is None else renumber_labels(np.where(void, 0, classes))
    return score_image(
        GroundTruth(renumber_labels(masks[0]), void, class_mask), renumber_labels(masks[1])
    )


def video_segmentation(
    true: Int[np.ndarray, "t h w"],
    predicted: Int[np.ndarray, "t h w"],
    void: Bool[np.ndarray, "t h w"] | None = None,
) -> Scores:
    """Returns one video's `video_fg_ari`, `video_mbo`, `frame_fg_ari` and `frame_mbo`, in percent.

    The first two score all frames as one image, and the others are means over the frames. FG-ARI is
    NaN for a video with fewer than two objects, and mBO for one with none.

    Args:
        true: The ground-truth instance masks, whose ids persist. 0 is the background.
        predicted: The predicted label masks.
        void: True on pixels that have no label.

    Example:
        >>> predicted = np.stack([scene.labels for scene in model.track(frames)])
        >>> video_segmentation(true, predicted)["video_fg_ari"]
    """
    masks = _check_masks([true, predicted, void], ["frames", "height", "width"])
    return score_video(Frame(*frame) for frame in zip(*masks, strict=True)).overall


def _check_masks(arguments: list[np.ndarray | None], axis_names: list[str]) -> list[np.ndarray]:
    """Returns the `arguments` that are not None, as arrays."""
    masks = [np.asarray(mask) for mask in arguments if mask is not None]
    require_condition(
        masks[0].ndim == len(axis_names)
        and masks[0].size > 0
        and all(mask.shape == masks[0].shape for mask in masks)
        and all(mask.dtype.kind in "iub" and mask.min() >= 0 for mask in masks),
        f"Give masks [{', '.join(axis_names)}] of one size, with whole numbers from 0 up.",
    )
    return masks
