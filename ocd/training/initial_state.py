"""Finds and restores the initial weights: a checkpoint's, those of `init_from`, or none."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from ocd.checkpoints.loader import ModelLoader
from ocd.checkpoints.manager import ALL_ITEMS, Checkpoint, CheckpointManager
from ocd.config.components import find_import_paths
from ocd.data.builder import Builder
from ocd.data.datasets import check_folder_dataset_files
from ocd.data.sources.video_directory import match_fingerprint
from ocd.data.training_images import TrainingImages
from ocd.errors import UserError
from ocd.method.method import Params
from ocd.method.pretrained import ModelComponents, load_components
from ocd.runtime import distributed
from ocd.runtime.rng import make_named_key
from ocd.training.held_out import load_inherited_images, read_resumed_images
from ocd.training.inputs import Inputs
from ocd.training.optimizer import make_optimizer
from ocd.training.resume import NEW_RUN, has_existing_run, resolve_config
from ocd.training.step import TrainState, init_state

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    workdir: Path
    config: ConfigDict  # resolved against the stored config, if the run is resumed
    checkpoints: CheckpointManager
    checkpoint: Checkpoint | None  # the one to resume from
    source_model: ModelLoader | None  # that of `init_from`, for a new run
    resumed_images: TrainingImages | None  # those that `checkpoint` was trained on
    builders: dict[str, Builder]  # by split; without videos, if the resumed run read none
    data_fingerprints: dict[str, str]  # by split

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


@dataclass(frozen=True)
class InitialState:
    """The training state's shapes and stored values. No `TrainState` is allocated yet."""

    optimizer: optax.GradientTransformation
    initialize: Callable[[Params], TrainState]  # from the pretrained weights that are finetuned
    shapes: TrainState
    restored: dict[str, Any]  # by checkpoint item; empty for random weights


def find_starting_point(
    config: ConfigDict, workdir: Path, builders: dict[str, Builder], trust_code: bool = False
) -> StartingPoint:
    """Opens the latest valid checkpoint, or else `init_from`. Every process must call it."""
    checkpoints = CheckpointManager(workdir)
    is_new_run = distributed.all_reduce_and(not has_existing_run(workdir))
    checkpoint = None if is_new_run else checkpoints.find_latest_valid_checkpoint(ALL_ITEMS)
    config = resolve_config(config, workdir, checkpoint.step if checkpoint else None)

    if is_new_run:
        check_folder_dataset_files(config.data)
    images = read_resumed_images(checkpoint, config) if checkpoint else None
    if images:
        builders = match_fingerprint(builders, images.fingerprint)
    fingerprints = {split: builder.compute_fingerprints()[0] for split, builder in builders.items()}
    if images and images.fingerprint != fingerprints["train"]:
        remedy = "If it read data.dir as plain photos, add --config.data.name=folder."
        if builders["train"].is_imported:
            remedy = f"{config.data.name} must return the same examples in the same order."
        raise UserError(f"The run in {workdir} was trained on other images. {remedy} {NEW_RUN}")
    source_model = None
    if config.init_from and is_new_run:
        paths = find_import_paths(config).values()
        source_model = ModelLoader(config.init_from, trust_code=trust_code, trusted_paths=paths)
    return StartingPoint(
        workdir, config, checkpoints, checkpoint, source_model, images, builders, fingerprints
    )


def load_pretrained(starting_point: StartingPoint) -> ModelComponents:
    """Builds the method with the pretrained weights that `starting_point` pins.

    It also sets `slots.out_size`. Every process must call it.
    """
    pinned = None
    if starting_point.checkpoint:
        pinned = starting_point.checkpoint.origin["frozen"]
    elif starting_point.source_model:
        pinned = starting_point.source_model.pinned_origins
    components = load_components(starting_point.config, pinned)
    checksums = [origin["sha256"] for origin in components.sources.values()]
    if not distributed.is_equal_across_processes([starting_point.data_fingerprints, checksums]):
        raise UserError("The hosts have different images or pretrained weights. Copy them again.")
    # Stored with the config, so that the encoder loads without the base.
    starting_point.config.slots.out_size = components.method.encoder.out_size
    return components


def restore_state(starting_point: StartingPoint, components: ModelComponents) -> InitialState:
    """Reads the checkpoint's weights and optimizer state, or the weights of `init_from`."""
    config = starting_point.config
    optimizer = make_optimizer(config.optimizer)
    initialize = partial(
        init_state, components.method, optimizer, make_named_key(config.seed, "init")
    )
    shapes = jax.eval_shape(initialize, components.finetuned)
    fitted_shapes = components.method.encoder.get_fitted_shapes()
    restored: dict[str, Any] = {}
    if starting_point.checkpoint:
        items = {"trainable": shapes.trainable, "optimizer": shapes.opt_state}
        restored = starting_point.checkpoint.read_arrays(items | fitted_shapes)
    elif starting_point.source_model:
        items = {"trainable": shapes.trainable}
        restored = starting_point.source_model.source.read_arrays(items | fitted_shapes, exact=True)
        log.info("Starting from the weights of %s", config.init_from)
    return InitialState(optimizer, initialize, shapes, restored)


def collect_training_images(starting_point: StartingPoint, inputs: Inputs) -> TrainingImages:
    """Returns the run's training split, and the images that its initial weights were trained on."""
    images = starting_point.resumed_images or load_inherited_images(
        starting_point.source_model, starting_point.config.data
    )
    return images.add_dataset(inputs.train.dataset, starting_point.data_fingerprints["train"])
