"""Probes a model's slots for the properties of their matched objects."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocd.config.validation import require_condition
from ocd.data.dataset import Dataset
from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.evaluation.data import EvaluationData
from ocd.evaluation.probes import match_slots, probe
from ocd.evaluation.results import SeedMetrics
from ocd.evaluation.segmentation.protocol import Scores, load_ground_truth
from ocd.evaluation.sharded_model import ShardedModel
from ocd.masks import resize

Encoded = tuple[int, dict[str, np.ndarray]]  # an image's index, and the encoder's outputs


@dataclass(frozen=True)
class PropertiesTask:
    model: ShardedModel
    probe: str  # the name of the probe's protocol

    def compute_metrics(self, data: EvaluationData, seed: int) -> SeedMetrics:
        encoded = self.model.encode_dataset(data, seed)
        size = self.model.loader.config.data.score_size
        scores = score_properties(data.dataset, encoded, size, self.probe, seed)
        return SeedMetrics([{} for _ in data.indices], scores)

    def describe_protocol(self, data: EvaluationData) -> dict[str, Any]:
        return {"probe": self.probe, "properties": get_property_units(data.dataset)}


def get_property_units(dataset: Dataset) -> dict[str, str]:
    example = dataset.records[0]
    return {
        name: "MSE" if example[key].dtype.kind == "f" else "% right"
        for name, key in dataset.properties.items()
    }


def match_objects(dataset: Dataset, encoded: Iterable[Encoded], size: int) -> dict[str, Any]:
    """Returns each matched object's slot, video or scene, and properties."""

    def match_image_objects(item: Encoded) -> dict[str, Any]:
        index, outputs = item
        example = dataset.records[index]
        slots = outputs["slots"]
        truth = load_ground_truth(example, size).instances
        objects, slot_indices = match_slots(
            truth, resize.compute_labels(outputs["attention"], truth.shape), len(slots)
        )
        video, _, frame = dataset.get_image_name(index).rpartition("/")
        return {
            "slots": slots[slot_indices],
            "groups": np.repeat(video or frame, len(slot_indices)),
            "object_count": [np.count_nonzero(np.bincount(truth.ravel())[1:])],
            **{name: example[key][objects - 1] for name, key in dataset.properties.items()},
        }

    images = list(map_with_prefetch(match_image_objects, encoded, THREAD_COUNT))
    return {key: np.concatenate([image[key] for image in images]) for key in images[0]}


def score_properties(
    dataset: Dataset, encoded: Iterable[Encoded], size: int, protocol: str, seed: int
) -> Scores:
    """Returns each property's probe score, and its chance level from shuffled slots."""
    objects = match_objects(dataset, encoded, size)
    slots, groups = objects["slots"], objects["groups"]
    require_condition(len(slots) > 0, "These images show no object, so there is nothing to probe.")
    shuffled = np.random.default_rng(seed).permutation(slots)
    scores: Scores = {"objects": int(objects["object_count"].sum()), "probed_objects": len(slots)}
    for name in dataset.properties:
        for prefix, inputs in [("", slots), ("shuffled_", shuffled)]:
            scores[f"{prefix}probe_{name}"] = probe(inputs, objects[name], groups, protocol, seed)
    return scores
