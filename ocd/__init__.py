"""Object-centric diffusion: learn object slots without labels, and generate and edit images."""

import importlib
from typing import TYPE_CHECKING, Any

from ocd.errors import UserError

__version__ = "0.4.0"

if TYPE_CHECKING:
    from ocd import metrics
    from ocd.config.loading import preset
    from ocd.data.images import find_images
    from ocd.evaluation.comparison.table import Comparison, compare
    from ocd.inference.detected_object import DetectedObject
    from ocd.inference.search import ObjectIndex
    from ocd.inference.tracked_scene import TrackedScene
    from ocd.method.losses.objective import ModelOutputs
    from ocd.model import Model, load
    from ocd.models.denoisers.output import DenoiserOutput
    from ocd.models.slot_attention import SlotAttention
    from ocd.scene import Scene, mix
    from ocd.training.trainer import train

__all__ = [
    "Comparison",
    "DenoiserOutput",
    "DetectedObject",
    "Model",
    "ModelOutputs",
    "ObjectIndex",
    "Scene",
    "SlotAttention",
    "TrackedScene",
    "UserError",
    "compare",
    "find_images",
    "load",
    "metrics",
    "mix",
    "preset",
    "train",
]

_SUBMODULES = ("config", "metrics", "pytorch")
_MODULE_BY_NAME = {
    "Comparison": "evaluation.comparison.table",
    "compare": "evaluation.comparison.table",
    "DenoiserOutput": "models.denoisers.output",
    "DetectedObject": "inference.detected_object",
    "TrackedScene": "inference.tracked_scene",
    "ModelOutputs": "method.losses.objective",
    "SlotAttention": "models.slot_attention",
    "Model": "model",
    "ObjectIndex": "inference.search",
    "load": "model",
    "find_images": "data.images",
    "preset": "config.loading",
    "Scene": "scene",
    "mix": "scene",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `ocd --help` does not wait for JAX.
    if name in _SUBMODULES:
        return importlib.import_module(f"ocd.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'ocd' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ocd.{_MODULE_BY_NAME[name]}"), name)
