"""Computes the video metrics of a model's tracked masks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Int
from PIL import Image

from ocd.evaluation.data import EvaluationData
from ocd.evaluation.results import SeedMetrics
from ocd.evaluation.sharded_model import ShardedModel
from ocd.evaluation.task import describe_masking
from ocd.evaluation.video.protocol import score_videos
from ocd.evaluation.video.sequences import Video
from ocd.inference.tracking import track_frames
from ocd.masks.options import MaskOptions


@dataclass(frozen=True)
class VideoTask:
    model: ShardedModel
    masking: MaskOptions

    def compute_metrics(self, data: EvaluationData, seed: int) -> SeedMetrics:
        size = self.model.loader.config.data.score_size

        def track_video(video: Video) -> Iterator[Int[np.ndarray, "s s"]]:
            frames = (Image.fromarray(data.mask_views.load_pixels(index)) for index in video)
            for scene in track_frames(self.model.scene_encoder, frames, self.masking, seed):
                yield replace(scene, size=(size, size)).labels

        return score_videos(data.source.builder, data.dataset, data.videos, track_video, size)

    def describe_protocol(self, data: EvaluationData) -> dict[str, Any]:
        masking = describe_masking(self.model.loader.config, self.masking)
        return {"videos": len(data.videos), **masking}
