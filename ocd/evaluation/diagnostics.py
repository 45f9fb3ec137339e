"""Unsupervised diagnostics of whether a run is learning slots."""

import numpy as np
from jaxtyping import Float
from scipy.special import xlogy

from ocd.evaluation.segmentation.protocol import Scores

MIN_USED_FRACTION = 0.005  # a slot is in use if it is the argmax on this fraction of an image
COLLAPSED_BELOW_SLOTS = 1.5
COLLAPSED_ABOVE_SIMILARITY = 0.995
UNIFORM_ABOVE_ENTROPY = 0.95
IGNORED_BELOW_RATIO = 1.02
PRETRAINED_IGNORED_BELOW_RATIO = 1.001  # such a denoiser does well with no slots at all
MIN_MBO_RATIO = 0.92


def compute_slot_fractions(attention: Float[np.ndarray, "k h w"]) -> Float[np.ndarray, " k"]:
    """Returns each slot's fraction of the image, descending, since slots have no fixed order."""
    wins = np.bincount(attention.argmax(axis=0).ravel(), minlength=len(attention))
    return np.sort(wins)[::-1] / wins.sum()


def compute_diagnostics(
    slots: Float[np.ndarray, "k d"], attention: Float[np.ndarray, "k h w"]
) -> Scores:
    slot_count = len(slots)
    normalized = slots / np.linalg.norm(slots, axis=1, keepdims=True).clip(1e-12)
    entropy = -xlogy(attention, attention).sum(axis=0).mean()
    return {
        "slots_in_use": float((compute_slot_fractions(attention) >= MIN_USED_FRACTION).sum()),
        "slot_similarity": float(
            (normalized @ normalized.T)[np.triu_indices(slot_count, min(slot_count - 1, 1))].mean()
        ),
        "attention_entropy": float(entropy / np.log(max(slot_count, 2))),  # 1 is uniform
    }


def list_training_problems(
    means: Scores, untrained_mbo: float | None, pretrained: bool
) -> list[str]:
    """Returns a message for each training problem that the mean metrics indicate."""
    problems = []
    used_count = means["slots_in_use"]
    similarity = means["slot_similarity"]
    if used_count < COLLAPSED_BELOW_SLOTS or similarity > COLLAPSED_ABOVE_SIMILARITY:
        problems.append(
            f"The slots have collapsed: an image uses {used_count:.1f} of them, and their mean "
            f"cosine similarity is {similarity:.3f}. Try a lower optimizer.learning_rate.slots "
            "or a longer warm-up."
        )
    if (entropy := means["attention_entropy"]) > UNIFORM_ABOVE_ENTROPY:
        problems.append(
            f"Attention is uniform: its entropy is {entropy:.0%} of the maximum, so no slot "
            "claims a region. Train for longer, or try slots.start=learned."
        )
    own_error = means["error"]
    other_error = means.get("error_other_slots", np.inf)
    min_ratio = PRETRAINED_IGNORED_BELOW_RATIO if pretrained else IGNORED_BELOW_RATIO
    if other_error < min_ratio * own_error:
        problems.append(
            f"The denoiser ignores the slots: its error is {own_error:.4f} with an image's own "
            f"slots and {other_error:.4f} with another image's. Train for longer, or raise "
            "diffusion.focus."
        )
    if untrained_mbo and (mbo := means.get("mbo_instance", np.inf)) < MIN_MBO_RATIO * untrained_mbo:
        problems.append(
            f"The masks are worse than before training: mBO is {mbo:.1f}, from "
            f"{untrained_mbo:.1f}. If that lasts, lower optimizer.learning_rate.slots."
        )
    return problems
