"""Finds and loads the images that an evaluation scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from ocd.checkpoints.loader import ModelLoader
from ocd.config.validation import require_condition
from ocd.data.builder import Builder, build_dataset
from ocd.data.dataset import Dataset
from ocd.data.datasets import find_builder, override_data_config, require_masks
from ocd.data.views import Views
from ocd.evaluation import held_out
from ocd.evaluation.batching import choose_batch_size
from ocd.evaluation.request import EvaluationRequest
from ocd.evaluation.video import sequences
from ocd.inference.dataset_predictions import sample_image_indices
from ocd.storage import get_cache_directory


@dataclass(frozen=True)
class DataSource:
    """A validated split that has not been built yet."""

    config: ConfigDict  # the model's `data` config, with the request's overrides
    builder: Builder
    mask_resolution: int
    min_image_size: int  # the short side that `builder` preserves; 0 if no metric crops masks


@dataclass(frozen=True)
class EvaluationData:
    source: DataSource
    exclusion: held_out.Exclusion
    mask_views: Views  # at `source.mask_resolution`
    training_size: int
    indices: Int[np.ndarray, " n"]  # of the scored images, sorted
    batch_size: int
    videos: Sequence[sequences.Video] = ()  # for the video metrics; their frames are `indices`

    @property
    def dataset(self) -> Dataset:
        return self.mask_views.dataset

    @cached_property
    def views(self) -> Views:
        """The images as training reads them, so that `resolution` affects only the masks."""
        dataset = self.dataset
        if self.source.min_image_size > self.training_size:
            builder = find_builder(self.source.config, self.source.builder.split)
            dataset = build_dataset(builder, get_cache_directory())
        return replace(self.mask_views, dataset=dataset, size=self.training_size)


def find_data_source(
    loader: ModelLoader, request: EvaluationRequest, mask_resolution: int
) -> DataSource:
    """Raises `UserError` if the split lacks annotations that the requested metrics need."""
    metrics = set(request.requested_metrics)
    config = override_data_config(loader.config.data, request.dataset, request.data, request.masks)
    split = held_out.choose_split(loader, config, request.split)
    min_image_size = mask_resolution if metrics & {"segmentation", "video"} else 0
    builder = find_builder(config, split, min_image_size)
    if "video" in metrics:
        sequences.require_videos(builder)
    elif metrics & {"segmentation", "detection", "properties"}:
        require_masks(builder)
    require_condition(
        "properties" not in metrics or bool(builder.properties),
        f"The {builder.name} dataset has no properties to probe. MOVi, CLEVRTex and the "
        "synthetic scenes have.",
    )
    return DataSource(config, builder, mask_resolution, min_image_size)


def load_evaluation_data(
    loader: ModelLoader, request: EvaluationRequest, source: DataSource, device_count: int
) -> EvaluationData:
    """Builds the split, excludes the model's training images, and selects `request.images`."""
    builder = source.builder
    training_images = held_out.load_training_images(loader, source.config, builder, request.split)
    dataset = build_dataset(builder, get_cache_directory())
    exclusion = held_out.find_exclusion(training_images, builder, dataset)
    mask_views = Views(dataset, source.mask_resolution, excluded=exclusion.indices)
    limit, videos = request.images, []
    if "video" in request.requested_metrics:  # all metrics then score the frames of whole videos
        videos = sequences.list_videos(builder, dataset)
        exclusion = held_out.exclude_whole_videos(exclusion, builder, videos)
        videos = sequences.sample_videos(videos, exclusion.indices, limit)
        other_indices = frozenset(range(len(dataset.records))).difference(*videos)
        mask_views, limit = replace(mask_views, excluded=other_indices), None
    indices = np.sort(sample_image_indices(mask_views, limit))
    batch_size = choose_batch_size(request, len(indices), device_count)
    training_size = loader.config.data.size
    return EvaluationData(source, exclusion, mask_views, training_size, indices, batch_size, videos)
