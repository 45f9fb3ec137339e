"""The device state of a new or resumed run, and its training and evaluation operations."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ocd.checkpoints.manager import CheckpointManager
from ocd.checkpoints.run_directory import read_config
from ocd.data.loader import iterate_batches
from ocd.data.training_images import TrainingImages
from ocd.errors import UserError, summarize_error
from ocd.evaluation.evaluator import Evaluation
from ocd.inference.concepts import build_concepts
from ocd.inference.predict import BATCH_SIZE_PER_DEVICE, make_predict
from ocd.method.encoder import Batch, Encoder
from ocd.method.method import Method, Params
from ocd.method.pretrained import ModelComponents
from ocd.method.step_metrics import Metrics
from ocd.runtime import distributed
from ocd.runtime.sharding import (
    get_fsdp_sharding,
    get_local_batch_indices,
    put_on_devices,
    shard_batch,
)
from ocd.training.compilation import compile_steps
from ocd.training.held_out import exclude_training_images
from ocd.training.initial_state import InitialState, StartingPoint
from ocd.training.inputs import Inputs
from ocd.training.metric_accumulator import to_log_record
from ocd.training.metrics_log import LogRecord
from ocd.training.step import Step, TrainState
from ocd.training.step_settings import StepSettings
from ocd.training.validation import generate_slot_grids, make_validation

log = logging.getLogger(__name__)


@dataclass
class Run:
    """Built by `create_run`. Building one writes nothing into `workdir`."""

    config: ConfigDict
    workdir: Path
    checkpoints: CheckpointManager
    resumed: bool
    initial_step: int
    unlogged: list[LogRecord]  # of the steps between the last log record and `initial_step`
    origin: dict[str, Any]  # checkpoint metadata: the training images and pretrained sources
    mesh: Mesh
    method: Method
    inputs: Inputs
    step_functions: dict[bool, Step]  # by whether the contrastive term is on
    state: TrainState
    fitted_groups: list[str]  # those of `frozen` that were fitted to the data
    frozen: Params
    validation_function: Callable[[Params, Params], Evaluation] | None

    def iterate_batches(self, start_step: int, stop_step: int) -> Iterator[Batch]:
        """Yields the sharded batches of `range(start_step, stop_step)`, which counts from 0."""
        seed = self.config.seed
        batch_size = self.config.batch_size
        local_indices = get_local_batch_indices(self.mesh, batch_size)
        for batch in iterate_batches(
            self.inputs.train, seed, batch_size, range(start_step, stop_step), local_indices
        ):
            yield shard_batch(self.mesh, batch)

    def train_step(self, step_number: int, batch: Batch) -> Metrics:
        """Runs step `step_number`, which counts from 1, and updates `state`."""
        self.state, metrics = self._run_step(step_number, self.state, batch)
        return metrics

    def dry_run_step(self, step_number: int) -> LogRecord:
        """Returns the metrics of step `step_number` with the current weights, without updating."""
        (batch,) = self.iterate_batches(step_number - 1, step_number)
        step, is_dry_run = _put_on_mesh((np.int32(step_number - 1), np.True_), self.mesh)
        state, metrics = self._run_step(
            step_number, replace(self.state, step=step, is_dry_run=is_dry_run), batch
        )
        self.state = replace(state, step=self.state.step)  # the previous arrays were donated
        return to_log_record(metrics)

    def get_checkpoint_arrays(self) -> dict[str, Any]:
        """Returns the arrays to save, by checkpoint item."""
        fitted = {key: self.frozen[key] for key in self.fitted_groups}
        return {"trainable": self.state.trainable, "optimizer": self.state.opt_state} | fitted

    def run_validation(self) -> Evaluation | None:
        if not self.validation_function:
            return None
        params = self.state.trainable, self.frozen
        evaluation = self.validation_function(*params)
        if not self.state.step:  # slot grids need a trained decoder
            return evaluation
        try:
            slot_grids = generate_slot_grids(
                self.config, self.method, self.mesh, *params, evaluation
            )
        except (UserError, jax.errors.JaxRuntimeError) as error:  # must not stop training
            if distributed.get_process_count() > 1 and not isinstance(error, UserError):
                raise  # the other hosts may be waiting in the sampler
            log.warning(
                "The report has no slot grids (eval_sheets=0 skips them): %s",
                summarize_error(error),
            )
            return evaluation
        return replace(evaluation, slot_grids=slot_grids)

    def save_concepts(self) -> None:
        """Writes the concept library, so that sampling scenes needs no training images."""
        config = self.config
        params = self.state.trainable, self.frozen
        if config.concepts.images and config.latent != "features":
            predict_slots = make_predict(self.method.encoder, self.mesh)(params, 0)
            batch_size = BATCH_SIZE_PER_DEVICE * self.mesh.size
            build_concepts(
                config, config.steps, predict_slots, self.inputs.train, batch_size
            ).write_file(self.workdir)

    def _run_step(
        self, step_number: int, state: TrainState, batch: Batch
    ) -> tuple[TrainState, Metrics]:
        # Past the run's end, the required step may not have been compiled.
        step_function = (
            self.step_functions.get(self.method.contrastive.is_enabled(step_number))
            or [*self.step_functions.values()][0]
        )
        return step_function(state, self.frozen, batch)


def compile_training_steps(
    starting_point: StartingPoint,
    components: ModelComponents,
    initial: InitialState,
    inputs: Inputs,
    mesh: Mesh,
) -> dict[bool, Step]:
    """Compiles from shapes alone. Raises `UserError` if a step does not fit in device memory."""
    config = starting_point.config
    method = components.method
    frozen = components.pretrained | method.encoder.get_fitted_shapes()
    shapes = initial.shapes, frozen, inputs.get_batch_shapes(config.batch_size)
    stored_settings = None
    if starting_point.checkpoint:
        stored = read_config(starting_point.workdir)
        stored_settings = StepSettings(stored.remat, stored.microbatches)
    return compile_steps(
        config, method, initial.optimizer, mesh, shapes, starting_point.step, stored_settings
    )


def create_run(
    starting_point: StartingPoint,
    components: ModelComponents,
    initial: InitialState,
    inputs: Inputs,
    training_images: TrainingImages,
    step_functions: dict[bool, Step],
    mesh: Mesh,
) -> Run:
    """Puts the training state and the frozen tree on `mesh`. The caches must be filled."""
    config = starting_point.config
    checkpoint = starting_point.checkpoint
    method = components.method
    state = _create_train_state(initial, components.finetuned, starting_point.step, mesh)
    fitted = _restore_or_fit_projection(initial, method.encoder, inputs)
    frozen = _put_on_mesh(components.pretrained | fitted, mesh)
    views = exclude_training_images(inputs.val, training_images)
    return Run(
        config=config,
        workdir=starting_point.workdir,
        checkpoints=starting_point.checkpoints,
        resumed=checkpoint is not None,
        initial_step=starting_point.step,
        unlogged=checkpoint.origin.get("unlogged", []) if checkpoint else [],
        origin={"data": training_images.to_json(), "frozen": components.sources},
        mesh=mesh,
        method=method,
        inputs=inputs,
        step_functions=step_functions,
        state=state,
        fitted_groups=list(fitted),
        frozen=frozen,
        validation_function=None if views is None else make_validation(config, method, mesh, views),
    )


def _create_train_state(
    initial: InitialState, finetuned: Params, step: int, mesh: Mesh
) -> TrainState:
    restored = initial.restored
    if "optimizer" in restored:
        step_array: Any = np.int32(step)
        state = TrainState(step_array, restored["trainable"], restored["optimizer"])
        return _put_on_mesh(state, mesh)
    initialize = jax.jit(initial.initialize, out_shardings=get_fsdp_sharding(mesh, initial.shapes))
    state = initialize(_put_on_mesh(finetuned, mesh))
    if restored:
        return replace(state, trainable=_put_on_mesh(restored["trainable"], mesh))
    return state


def _restore_or_fit_projection(initial: InitialState, encoder: Encoder, inputs: Inputs) -> Params:
    shapes = encoder.get_fitted_shapes()
    if initial.restored and shapes:
        return {item: initial.restored[item] for item in shapes}
    return distributed.broadcast_from_primary(inputs.fit_projection(encoder.pca_component_count))


def _put_on_mesh(tree: Any, mesh: Mesh) -> Any:
    return put_on_devices(tree, get_fsdp_sharding(mesh, tree))
