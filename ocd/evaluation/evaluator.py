"""Runs a predict function over a dataset, and collects metrics, diagnostics and previews."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from PIL import Image
from tqdm import tqdm

from ocd.data.images import read_image
from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.data.transforms import apply_view
from ocd.data.views import Views
from ocd.evaluation import diagnostics
from ocd.evaluation.segmentation.protocol import (
    MASK_PREFIXES,
    Scores,
    average_over_images,
    load_ground_truth,
    score_image,
)
from ocd.inference.dataset_predictions import Predict, iterate_predictions, sample_image_indices
from ocd.inference.encoding import Outputs
from ocd.masks import resize
from ocd.visualization import overlays
from ocd.visualization.attention_grid import render_attention_grid

PREVIEW_COUNT = 8
PREVIEW_SIZE = 192

Preview = tuple[str, dict[str, Image.Image]]  # an image's name, and its renderings by caption
Postprocess = Callable[[int, Outputs], Outputs]  # transforms one image's outputs, given its index


@dataclass(frozen=True)
class Evaluation:
    image_scores: dict[int, Scores]  # by the image's index
    means: Scores
    slot_fractions: Float[np.ndarray, " k"]
    previews: list[Preview]
    attention_grid: Image.Image | None  # of the first image, where the denoiser cross-attends
    outputs: list[dict[str, np.ndarray]]  # of the images in `previews`
    slot_grids: list[Image.Image] = field(default_factory=list)

    @property
    def image_count(self) -> int:
        return len(self.image_scores)


def evaluate_predictions(
    predict: Predict,
    views: Views,
    score_size: int,
    batch_size: int,
    limit: int | None = None,
    postprocess: Postprocess = lambda index, outputs: outputs,
    thread_count: int = THREAD_COUNT,
    preview_count: int = PREVIEW_COUNT,
) -> Evaluation:
    """Scores each image once. `batch_size` must be even, since images exchange slots in pairs."""
    indices = sample_image_indices(views, limit)
    scores_by_index = {}
    slot_fractions = []
    preview_outputs = []
    attention_grid = None
    previews: list[Preview] = []
    results = iterate_predictions(predict, views, indices, batch_size, thread_count)

    def score_result(result: tuple[int, Outputs]) -> tuple[int, Outputs, Scores]:
        index = result[0]
        outputs = postprocess(*result)
        return index, outputs, _score_outputs(views, score_size, index, outputs)

    scored = map_with_prefetch(score_result, results, thread_count)
    for index, outputs, image_scores in tqdm(
        scored, "evaluate", len(indices), leave=False, disable=None
    ):
        if len(indices) == 1:
            image_scores.pop("error_other_slots", None)  # there is no other image
        if "error_other_slots" in image_scores:
            image_scores["delta"] = image_scores["error"] - image_scores["error_other_slots"]
        scores_by_index[index] = image_scores
        slot_fractions.append(diagnostics.compute_slot_fractions(outputs["attention"]))
        if len(previews) < preview_count:
            previews.append(_render_preview(views, index, outputs))
            preview_outputs.append(outputs)
        if previews and attention_grid is None and "cross_attention" in outputs:
            overlay = previews[0][1]["attention masks"]
            attention_grid = render_attention_grid(
                overlay, outputs["attention"], outputs["cross_attention"]
            )
    means = average_over_images(scores_by_index.values())
    return Evaluation(
        scores_by_index,
        means,
        np.mean(slot_fractions, axis=0),
        previews,
        attention_grid,
        preview_outputs,
    )


def _score_outputs(views: Views, size: int, index: int, outputs: dict[str, np.ndarray]) -> Scores:
    image_scores: Scores = {}
    if views.dataset.has_masks:
        truth = load_ground_truth(views.dataset.records[index], size)
        for kind in filter(outputs.__contains__, MASK_PREFIXES):
            scores = score_image(truth, resize.compute_labels(outputs[kind], (size, size)))
            image_scores |= {MASK_PREFIXES[kind] + name: value for name, value in scores.items()}
    image_scores |= diagnostics.compute_diagnostics(outputs["slots"], outputs["attention"])
    attention_weights = outputs.get("cross_attention")
    if attention_weights is not None and attention_weights.shape[1] > len(outputs["slots"]):
        image_scores["register_mass"] = float(attention_weights[:, -1].mean())
    return image_scores | {
        name: float(values) for name, values in outputs.items() if not values.ndim
    }


def _render_preview(views: Views, index: int, outputs: dict[str, np.ndarray]) -> Preview:
    example = views.dataset.records[index]
    size = PREVIEW_SIZE
    image = Image.fromarray(apply_view(read_image(example["image"]), size))
    previews = {"image": image}
    for kind in filter(outputs.__contains__, MASK_PREFIXES):
        previews[f"{kind} masks"] = overlays.render_overlay(
            image, resize.compute_labels(outputs[kind], (size, size))
        )
    return example["name"].decode(errors="replace"), previews
