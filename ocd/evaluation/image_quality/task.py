"""Generates the images of each reconstruction and generation metric, and scores them."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from ocd.data.builder import build_dataset
from ocd.data.datasets import find_builder
from ocd.data.views import Views
from ocd.evaluation.data import EvaluationData
from ocd.evaluation.image_quality import evaluator
from ocd.evaluation.image_quality.networks import load_networks
from ocd.evaluation.request import EvaluationRequest
from ocd.evaluation.results import SeedMetrics
from ocd.evaluation.segmentation.protocol import Scores
from ocd.evaluation.sharded_model import ShardedModel
from ocd.inference.concepts import Concepts, load_concepts
from ocd.inference.dataset_predictions import sample_image_indices
from ocd.inference.generator import Generator, SamplingOptions
from ocd.scene import Scene, make_scene_from_slots
from ocd.storage import get_cache_directory

SAMPLE_COUNT = 1000  # of scenes from the concept library, as in CODiT


class RealImages(NamedTuple):
    views: Views
    indices: Int[np.ndarray, " n"]


class SceneSet(NamedTuple):
    """The scenes of one generation metric, and the real images to compare their images with."""

    metric: str
    scenes: Iterable[Scene]
    scene_count: int
    slot_count: int
    real_images: RealImages


class ImageQualityTask:
    """The constructor loads the feature networks, and finds the training split if it is needed."""

    def __init__(
        self,
        model: ShardedModel,
        request: EvaluationRequest,
        sampling: SamplingOptions,
        data_config: ConfigDict,
    ) -> None:
        self.sampling = sampling
        self._model = model
        self._config = model.loader.config
        self._request = request
        self._data_config = data_config
        needs_training_split = {"single_slot", "sampled"} & set(request.requested_metrics)
        self._train_builder = find_builder(data_config, "train") if needs_training_split else None
        self.networks = load_networks(request, self._config.data.size)
        self._evaluator = evaluator.ImageQualityEvaluator(self.networks, request.fid_size)

    def compute_metrics(self, data: EvaluationData, seed: int) -> SeedMetrics:
        metrics = SeedMetrics([{} for _ in data.indices])
        scenes = self._encode_scenes(data, seed)
        generator = self._build_generator(data.batch_size)
        if "reconstruction" in self._request.requested_metrics:
            images = evaluator.generate_scene_images(
                generator, scenes, seed, self._config.slots.count
            )
            metrics = SeedMetrics(
                *self._evaluator.score_reconstructions(images, data.views, data.indices, seed)
            )
        for scene_set in self._build_scene_sets(data, scenes, seed):
            metrics.overall |= self._score_scene_set(generator, scene_set, seed)
        return metrics

    def describe_protocol(self, data: EvaluationData) -> dict[str, Any]:
        networks = {name: network.identity for name, network in self.networks.items()}
        return asdict(self.sampling) | {"networks": networks, "fid_size": self._request.fid_size}

    def _encode_scenes(self, data: EvaluationData, seed: int) -> list[Scene]:
        """Returns each image's scene, or an empty list if no requested metric uses them."""
        if not {"reconstruction", "composed", "single_slot"} & set(self._request.requested_metrics):
            return []
        size = (self._config.data.size, self._config.data.size)
        encoded = self._model.encode_dataset(data, seed)
        return [
            make_scene_from_slots(outputs["slots"], outputs["state"], size)
            for _, outputs in encoded
        ]

    def _build_generator(self, batch_size: int) -> Generator:
        """Without `request.batch_size`, the generator chooses its own for the platform."""
        model = self._model
        return Generator(
            model.loader.loaded_method.method,
            model.method_params.trainable,
            model.method_params.frozen,
            self.sampling,
            model.mesh,
            batch_size if self._request.batch_size else None,
        )

    def _build_scene_sets(
        self, data: EvaluationData, scenes: list[Scene], seed: int
    ) -> Iterator[SceneSet]:
        requested = self._request.requested_metrics
        slot_count = self._config.slots.count
        if "composed" in requested:
            composed = evaluator.compose_scenes(scenes, seed)
            real_images = RealImages(data.views, data.indices)
            yield SceneSet("composed", composed, len(scenes), slot_count, real_images)
        if "single_slot" in requested:
            singles = evaluator.iterate_single_slots(scenes)
            scene_count = len(scenes) * slot_count
            yield SceneSet("single_slot", singles, scene_count, 1, self._training_images)
        if "sampled" in requested:
            library = self._concept_library
            scene_count = min(self._request.images or SAMPLE_COUNT, SAMPLE_COUNT)
            sampled = (
                library.sample_scene(seed * SAMPLE_COUNT + index, self._config.data.size)
                for index in range(scene_count)
            )
            cluster_count = len(np.unique(library.cluster))
            yield SceneSet("sampled", sampled, scene_count, cluster_count, self._training_images)

    def _score_scene_set(self, generator: Generator, scene_set: SceneSet, seed: int) -> Scores:
        real = scene_set.real_images
        images = evaluator.generate_scene_images(
            generator, scene_set.scenes, seed, scene_set.slot_count
        )
        scores = self._evaluator.compare_image_sets(
            scene_set.metric, images, scene_set.scene_count, real.views, real.indices, seed
        )
        scores |= {"pictures": scene_set.scene_count, "real_images": len(real.indices)}
        return {f"{scene_set.metric}_{name}": value for name, value in scores.items()}

    @cached_property
    def _training_images(self) -> RealImages:
        assert self._train_builder
        views = Views(
            build_dataset(self._train_builder, get_cache_directory()), self._config.data.size
        )
        return RealImages(views, np.sort(sample_image_indices(views, self._request.images)))

    @cached_property
    def _concept_library(self) -> Concepts:
        return load_concepts(self._model.loader, self._data_config, self._model.mesh)
