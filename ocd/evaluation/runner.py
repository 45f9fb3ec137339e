"""Runs an evaluation: validates the request, opens the data, and collects each seed's metrics."""

import logging
from collections.abc import Callable

from ml_collections import ConfigDict

from ocd.checkpoints.loader import ModelLoader
from ocd.config.validation import require_condition
from ocd.evaluation.data import find_data_source, load_evaluation_data
from ocd.evaluation.detection.task import DetectionTask
from ocd.evaluation.image_quality.task import ImageQualityTask
from ocd.evaluation.probes import PROTOCOLS
from ocd.evaluation.properties import PropertiesTask
from ocd.evaluation.protocol_record import build_protocol_record
from ocd.evaluation.published import get_published_scores
from ocd.evaluation.request import EvaluationRequest
from ocd.evaluation.results import Results, SeedMetrics
from ocd.evaluation.segmentation.protocol import Scores
from ocd.evaluation.segmentation.task import SegmentationTask
from ocd.evaluation.sharded_model import ShardedModel
from ocd.evaluation.task import Task
from ocd.evaluation.video.task import VideoTask
from ocd.inference.generator import SamplingOptions, resolve_sampling_options
from ocd.masks.options import resolve_mask_options
from ocd.runtime.sharding import make_mesh

log = logging.getLogger(__name__)


class EvaluationRunner:
    """The constructor validates the whole request before it builds the dataset, which is slow."""

    def __init__(self, loader: ModelLoader, request: EvaluationRequest) -> None:
        self.loader = loader
        self.request = request
        self.model = ShardedModel(loader, make_mesh())

        require_condition(
            request.probe in PROTOCOLS, f"The probe must be {' or '.join(PROTOCOLS)}."
        )
        masking = resolve_mask_options(
            loader.config,
            loader.encoder.backbone_shape,
            request.slots,
            request.resolution,
            request.refine,
        )
        sampling = _choose_sampling(loader.config, request)
        source = find_data_source(loader, request, masking.resolution)
        task_factories: dict[str, Callable[[], Task]] = {
            "segmentation": lambda: SegmentationTask(self.model, request, masking),
            "detection": lambda: DetectionTask(self.model, masking),
            "video": lambda: VideoTask(self.model, masking),
            "properties": lambda: PropertiesTask(self.model, request.probe),
        }
        requested = request.requested_metrics
        self.tasks = [task_factories[name]() for name in requested if name in task_factories]
        if sampling:  # one task serves all the metrics of generated images
            self.tasks.append(ImageQualityTask(self.model, request, sampling, source.config))
        self.data = load_evaluation_data(loader, request, source, self.model.mesh.size)

    def run_evaluation(self) -> Results:
        seeds = range(self.request.seed, self.request.seed + self.request.seeds)
        metrics_by_seed = {seed: self._compute_metrics(seed) for seed in seeds}
        image_names = [
            self.data.dataset.get_image_name(index) for index in self.data.indices.tolist()
        ]
        protocol = build_protocol_record(self.loader, self.request, self.data, self.tasks)
        return Results(protocol, image_names, metrics_by_seed, self._get_published_scores())

    def _compute_metrics(self, seed: int) -> SeedMetrics:
        metrics = SeedMetrics([{} for _ in self.data.indices])
        for task in self.tasks:
            metrics.merge_metrics(task.compute_metrics(self.data, seed))
        return metrics

    def _get_published_scores(self) -> Scores:
        builder = self.data.source.builder
        if not builder.official_count:
            return {}
        paper = self.loader.config.paper
        return get_published_scores(
            paper, builder.name, builder.split, self.request.probe, self.request.fid_size
        )


def _choose_sampling(config: ConfigDict, request: EvaluationRequest) -> SamplingOptions | None:
    """Returns None if no requested metric generates images."""
    options = {key: getattr(request, key) for key in ("sampler", "steps", "guidance")}
    if request.generates_images:
        return resolve_sampling_options(config, **options)
    if any(value is not None for value in options.values()):
        log.warning(
            "sampler, steps and guidance are ignored: no requested metric generates images."
        )
    return None
