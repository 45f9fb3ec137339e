"""Collects a run's metrics at one step, each with the conditions under which it was measured."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ocd.evaluation.comparison.grouping import get_masks_location
from ocd.evaluation.comparison.stored_run import VALIDATION_PREFIX, StoredRun
from ocd.outputs.redaction import redact_paths
from ocd.storage import hash_json

# The keys of an evaluation's protocol that describe the model or select metrics. Every other key
# must be equal for two results to be comparable.
MODEL_PROTOCOL_KEYS = {
    "model",
    "model_fingerprint",
    "step",
    "paper",
    "slots",
    "image_size",
    "mask_t",
    "metrics",
    "baselines",
}
DATA_PROTOCOL_KEYS = ("dataset", "split", "images", "data_fingerprint", "data_build")
COUNT_KEYS = ("images", "videos", "excluded_images", "unannotated_images")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conditions:
    """Metrics may be averaged or shown in one row only if their conditions are equal."""

    source: str  # "evaluate", "validation" or "training"
    description: str = field(compare=False)  # a copy of a dataset may have another name
    id: str = ""  # a hash of the images and of how they were scored


TRAINING = Conditions("training", "Training log; a loss depends on the run's objective and data")


def collect_measurements(run: StoredRun, step: int) -> dict[Conditions, dict[str, float]]:
    measurements: dict[Conditions, dict[str, float]] = {}
    for conditions, metrics in _iterate_measurements(run, step):
        merged = measurements.setdefault(conditions, {})
        if any(merged.get(key, value) != value for key, value in metrics.items()):
            log.warning("Warning: %s has conflicting evaluations. The newest is used.", run.name)
        merged |= metrics
    return measurements


def get_validation_conditions(run: StoredRun) -> Conditions:
    """Infers the conditions from the config, since a log record does not store them."""
    config = run.config
    name = PurePath(config["data.dir"]).name or config["data.name"]
    identity = [run.data_fingerprint or config["data.dir"], get_masks_location(run)]
    # Validation excludes the training images of `init_from`.
    identity += [config["data.kwargs"], config["data.held_out"], config["init_from"]]
    limit = config["eval_images"]
    if config["data.name"] == "synthetic":
        identity = [config["data.val_scenes"], config["data.size"]]
        limit = min(limit, config["data.val_scenes"])
    description = (
        f"Validation during training: at most {limit} images of {name}, "
        f"score_size={config['data.score_size']}"
    )
    return Conditions(
        "validation", description, hash_json(identity, limit, config["data.score_size"])
    )


def _iterate_measurements(
    run: StoredRun, step: int
) -> Iterator[tuple[Conditions, dict[str, float]]]:
    for evaluation in run.evaluations:
        if evaluation["protocol"]["step"] == step:
            scores = {
                key: value
                for key, value in evaluation["scores"].items()
                if key not in COUNT_KEYS and not key.endswith("_std")
            }
            yield _get_evaluation_conditions(run, evaluation), scores
    record = next((record for record in reversed(run.records) if record["step"] == step), {})
    validation = {
        key.removeprefix(VALIDATION_PREFIX): value
        for key, value in record.items()
        if key.startswith(VALIDATION_PREFIX)
    }
    yield get_validation_conditions(run), validation
    training = {k: v for k, v in record.items() if not k.startswith(VALIDATION_PREFIX)}
    if training.pop("step", 0):
        training |= _compute_training_time(run, step)
    yield TRAINING, training


def _get_evaluation_conditions(run: StoredRun, evaluation: dict[str, Any]) -> Conditions:
    protocol = evaluation["protocol"]
    options = {
        key: value
        for key, value in protocol.items()
        if key not in {*MODEL_PROTOCOL_KEYS, *DATA_PROTOCOL_KEYS, "official_images"}
    }
    if options.get("held_out") is True:
        del options["held_out"]
    identity = [protocol.get("data_fingerprint")]
    if protocol["dataset"] == "folder":  # its fingerprint does not cover the ground-truth masks
        identity.append(protocol.get("data_build"))
    if options.get("excluded_images"):  # which ones depends on the training images
        identity += [run.data_fingerprint, run.config["init_from"]]
    else:
        options.pop("excluded_images", None)
    options["seeds"] = evaluation.get("seeds")
    texts = (
        f"{key}={value if isinstance(value, str) else json.dumps(value, sort_keys=True)}"
        for key, value in sorted(redact_paths(options).items())
    )
    images = f"{protocol['images']} images of {protocol['dataset']}/{protocol['split']}"
    description = f"ocd evaluate: {images}, {', '.join(texts)}"
    return Conditions("evaluate", description, hash_json(identity, description))


def _compute_training_time(run: StoredRun, step: int) -> dict[str, float]:
    """Returns the time in training steps up to `step`, or nothing if a throughput is missing."""
    seconds, previous_step = 0.0, 0
    for record in run.records:
        if 0 < record["step"] <= step:
            if not record.get("images_per_second"):
                return {}
            image_count = (record["step"] - previous_step) * run.config["batch_size"]
            seconds += image_count / record["images_per_second"]
            previous_step = int(record["step"])
    return {"training_minutes": seconds / 60}
