"""Computes the detection metrics of a model, on whole images at their original size."""

from functools import partial
from typing import Any

from ocd.data.images import read_image
from ocd.evaluation.data import EvaluationData
from ocd.evaluation.detection.ground_truth import ImageTruth, load_image_truths
from ocd.evaluation.detection.scores import (
    MAX_DETECTION_COUNT,
    Detection,
    require_objects,
    score_detections,
)
from ocd.evaluation.processes import map_across_processes
from ocd.evaluation.results import SeedMetrics
from ocd.evaluation.sharded_model import ShardedModel
from ocd.evaluation.task import describe_masking
from ocd.inference.detection import detect_objects
from ocd.masks.options import MaskOptions
from ocd.masks.rle import encode_rle


class DetectionTask:
    """Serves one `EvaluationData`."""

    def __init__(self, model: ShardedModel, masking: MaskOptions) -> None:
        self._model = model
        self._masking = masking
        self._truths: list[ImageTruth] = []

    def compute_metrics(self, data: EvaluationData, seed: int) -> SeedMetrics:
        indices = data.indices.tolist()
        if not self._truths:
            self._truths = load_image_truths(data.source.builder, data.dataset, indices)
            require_objects(self._truths)
        pairs = list(zip(indices, self._truths, strict=True))
        detections = map_across_processes(partial(self._detect_image, data, seed), pairs, "detect")
        return score_detections(self._truths, detections)

    def describe_protocol(self, data: EvaluationData) -> dict[str, Any]:
        return describe_masking(self._model.loader.config, self._masking)

    def _detect_image(
        self, data: EvaluationData, seed: int, pair: tuple[int, ImageTruth]
    ) -> list[Detection]:
        index, truth = pair
        if not truth.is_annotated:
            return []
        builder = data.source.builder
        is_downscaled = builder.name == "folder"  # other datasets store the original files
        source = builder.files[index] if is_downscaled else data.dataset.records[index]["image"]
        objects = detect_objects(self._model.scene_encoder, read_image(source), self._masking, seed)
        return [
            Detection(
                float(detected.score),
                list(map(float, detected.box)),
                encode_rle(detected.box_mask, detected.box, detected.image_size),
            )
            for detected in objects[:MAX_DETECTION_COUNT]
        ]
