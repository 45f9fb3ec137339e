"""The record of everything that an evaluation's metrics depend on, which is saved with them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ocd.checkpoints.loader import ModelLoader
from ocd.evaluation.data import EvaluationData
from ocd.evaluation.request import EvaluationRequest
from ocd.evaluation.splits import describe_split
from ocd.evaluation.task import Task


def build_protocol_record(
    loader: ModelLoader, request: EvaluationRequest, data: EvaluationData, tasks: Iterable[Task]
) -> dict[str, Any]:
    """Returns a JSON-serializable dictionary."""
    config = loader.config
    directory = loader.files.directory
    protocol = {
        "model": directory.name if directory else loader.files.name,
        "model_fingerprint": loader.fingerprint,
        "step": loader.step,
        "paper": config.paper,
        "metrics": request.requested_metrics,
        **describe_split(data.source.builder, data.dataset),
        "images": len(data.indices),
        "excluded_images": len(data.exclusion.indices),
        "held_out": data.exclusion.held_out,
        "image_size": config.data.size,
        "score_size": config.data.score_size,
        "slots": config.slots.count,
        "precision": np.dtype(loader.encoder.dtype).name,
    }
    for task in tasks:
        protocol |= task.describe_protocol(data)
    return protocol
