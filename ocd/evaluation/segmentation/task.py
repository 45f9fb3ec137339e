"""Computes the segmentation metrics of a model's masks and of the clustering baselines."""

import math
from functools import cached_property, partial
from typing import Any

from ocd.config.components import is_import_path
from ocd.config.validation import require_condition
from ocd.data.views import Views
from ocd.evaluation.batching import estimate_mask_memory
from ocd.evaluation.data import EvaluationData
from ocd.evaluation.evaluator import evaluate_predictions
from ocd.evaluation.request import EvaluationRequest
from ocd.evaluation.results import SeedMetrics
from ocd.evaluation.segmentation.baselines import compute_baseline_masks
from ocd.evaluation.segmentation.protocol import Scores
from ocd.evaluation.sharded_model import PredictFactory, ShardedModel
from ocd.evaluation.task import describe_masking
from ocd.inference.dataset_predictions import Predict
from ocd.inference.encoding import Outputs, postprocess_masks
from ocd.masks.options import MaskOptions
from ocd.method.components import get_decoder_traits


class SegmentationTask:
    """Serves one `EvaluationData`. The constructor rejects masks that exceed the memory limit."""

    def __init__(
        self, model: ShardedModel, request: EvaluationRequest, masking: MaskOptions
    ) -> None:
        config = model.loader.config
        encoder = model.loader.encoder
        self._is_as_trained = not describe_masking(config, masking)
        self._decoder_traits = get_decoder_traits(config)
        self._model = model
        self._config = config
        self._masking = masking
        self._request = request
        self._has_baselines = request.baselines and not encoder.trains_backbone
        self._memory = estimate_mask_memory(config, encoder, masking, self._has_baselines)
        self._encoder_scores: dict[int | None, list[Scores]] = {}  # by seed; None for any seed

    def compute_metrics(self, data: EvaluationData, seed: int) -> SeedMetrics:
        image_scores = self._score_images(data, seed)
        require_condition(
            any(not math.isnan(scores["mbo_instance"]) for scores in image_scores),
            f"None of the {len(image_scores)} scored images has an object in its centre crop, so "
            "any mask would score 100. Raise --images, or give other --data.",
        )
        return SeedMetrics(image_scores)

    def describe_protocol(self, data: EvaluationData) -> dict[str, Any]:
        protocol = describe_masking(self._config, self._masking)
        if self._decoder_traits.returns_masks and self._decoder_traits.is_denoiser:
            protocol["mask_t"] = self._config.diffusion.mask_t
        if not self._request.baselines:
            protocol["baselines"] = False
        return protocol

    def _score_images(self, data: EvaluationData, seed: int) -> list[Scores]:
        """Returns the metrics of each image of `data.indices`."""
        if not self._decoder_traits.returns_masks:
            return self._score_encoder(data, seed)
        predict = self._method_predict(seed)
        if self._is_as_trained:
            return self._score_masks(predict, data, data.mask_views, data.batch_size, seed)
        # The denoiser runs only at the trained settings, so the overrides need a second pass.
        denoiser_scores = self._score_masks(predict, data, data.views, data.batch_size, seed=None)
        pairs = zip(denoiser_scores, self._score_encoder(data, seed), strict=True)
        return [denoiser | encoder for denoiser, encoder in pairs]

    def _score_encoder(self, data: EvaluationData, seed: int) -> list[Scores]:
        key = seed if self._depends_on_seed() else None
        if key not in self._encoder_scores:
            batch_size = self._memory.limit_batch_size(data.batch_size, self._model.mesh.size)
            self._encoder_scores[key] = self._score_masks(
                self._encoder_predict(seed), data, data.mask_views, batch_size, seed
            )
        return self._encoder_scores[key]

    def _score_masks(
        self,
        predict: Predict,
        data: EvaluationData,
        views: Views,
        batch_size: int,
        seed: int | None,
    ) -> list[Scores]:
        """`seed` is that of the baselines. None skips them and all other post-processing."""
        options: dict[str, Any] = {"thread_count": self._memory.thread_count, "preview_count": 0}
        if seed is not None:
            options["postprocess"] = partial(self._postprocess_outputs, views, seed)
        score_size = self._config.data.score_size
        evaluation = evaluate_predictions(
            predict, views, score_size, batch_size, len(data.indices), **options
        )
        return [evaluation.image_scores[index] for index in data.indices.tolist()]

    def _postprocess_outputs(
        self, views: Views, seed: int, index: int, outputs: Outputs
    ) -> Outputs:
        points = outputs.pop("points", None)
        baselines = {}
        if self._has_baselines:
            assert points is not None
            baselines = compute_baseline_masks(points, self._masking.slots, seed)
        image = views.load_pixels(index) if self._masking.refine else None
        mask_names = ["attention", *baselines]
        return postprocess_masks(outputs | baselines, self._masking, image, mask_names)

    def _depends_on_seed(self) -> bool:
        slots = self._config.slots
        samples_extra_slots = slots.start == "learned" and self._masking.slots > slots.count
        may_read_noise = slots.start == "gaussian" or is_import_path(slots.name)
        return self._has_baselines or may_read_noise or samples_extra_slots

    @cached_property
    def _encoder_predict(self) -> PredictFactory:
        return_features = self._has_baselines or self._masking.merge
        return self._model.build_encoder_predict(self._masking.slots, return_features)

    @cached_property
    def _method_predict(self) -> PredictFactory:
        return self._model.build_method_predict(self._has_baselines and self._is_as_trained)
