"""The training entry point and loop: steps, logging, checkpoints and stopping."""

import errno
import logging
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path

import jax
from ml_collections import ConfigDict

from ocd import storage
from ocd.checkpoints import run_directory
from ocd.config.batching import check_devices
from ocd.config.validation import check_config, require_condition
from ocd.data.builder import Builder
from ocd.errors import UserError, summarize_error
from ocd.method.compatibility import check_components
from ocd.runtime import distributed
from ocd.runtime.sharding import make_mesh
from ocd.training import profiler
from ocd.training.callbacks import Callback, CallbackRunner
from ocd.training.checkpoint_writer import AsyncCheckpointWriter
from ocd.training.initial_state import (
    collect_training_images,
    find_starting_point,
    load_pretrained,
    restore_state,
)
from ocd.training.inputs import find_builders, open_inputs
from ocd.training.lock import acquire_run_lock
from ocd.training.memory import is_out_of_memory
from ocd.training.metric_accumulator import (
    MAX_CONSECUTIVE_NONFINITE_STEPS,
    MetricAccumulator,
    average_records,
    make_nonfinite_error,
)
from ocd.training.monitor import Monitor
from ocd.training.resume import has_existing_run, resolve_inherited_keys
from ocd.training.run import Run, compile_training_steps, create_run
from ocd.training.stopping import StopRequest, exit_on_signal
from ocd.training.wandb_logging import check_wandb_installed, open_wandb_run

log = logging.getLogger(__name__)


def train(
    config: ConfigDict,
    workdir: Path | str,
    *,
    callbacks: Sequence[Callback] = (),
    trust_code: bool = False,
) -> None:
    """Trains up to `config.steps`, resuming from the latest checkpoint in `workdir`, if any.

    SIGTERM and Ctrl-C save a checkpoint, and then raise `SystemExit` and `KeyboardInterrupt`.
    During the last step, they let the run finish instead.

    Args:
        config: The config, from `ocd.preset` or `ocd.config.default_config`.
        workdir: The run directory, as a local path or a `gs://` URL. It is created if missing.
        callbacks: Functions that the primary process calls in order as `callback(step, metrics)`,
            for each new record of metrics.jsonl. `metrics` maps names to numbers. If one raises an
            exception, training saves a checkpoint, stops, and raises that exception.
        trust_code: Whether to allow import paths that `config` does not name itself: those of the
            model in `init_from`, and those that a resumed run inherits from `workdir`.

    Raises:
        UserError: If `config` is invalid or incompatible with the run in `workdir`, `workdir` is
            locked or has other files, memory or disk space runs out, or training diverges.

    Example:
        >>> ocd.train(ocd.preset("demo", {"steps": 100}), "runs/demo")
        >>> model = ocd.load("runs/demo")
    """
    callback_runner = CallbackRunner(callbacks)
    distributed.initialize_distributed()
    workdir = storage.to_path(workdir)
    config = resolve_inherited_keys(config, workdir, trust_code)
    check_config(config)
    check_components(config)
    check_devices(config, jax.device_count())
    check_wandb_installed(config)
    builders = find_builders(config)
    has_existing_run(workdir)  # raises for an unrelated directory, before it gets a lock file
    try:
        storage.make_directory(workdir)
        with acquire_run_lock(workdir) if distributed.is_primary_process() else nullcontext():
            distributed.wait_at_barrier()  # read `workdir` only after it is locked
            run = prepare_run(config, workdir, builders, trust_code)
            stop_signal = run_training(run, callback_runner)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"The device ran out of memory ({summarize_error(error)}). Stop other programs that "
            "use it, or raise --config.microbatches. The same run then resumes."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"The disk is full ({error}). Free space for {workdir} and the cache. The same "
            "command resumes from the earlier checkpoints, which are intact."
        ) from error
    if callback_runner.error is not None:
        raise callback_runner.error
    if stop_signal:
        exit_on_signal(stop_signal)


def prepare_run(
    config: ConfigDict, workdir: Path, builders: dict[str, Builder], trust_code: bool = False
) -> Run:
    """Loads the data and weights, and compiles the steps. Writes nothing into `workdir`.

    The host's copies of the restored weights are released when this returns.
    """
    starting_point = find_starting_point(config, workdir, builders, trust_code)
    config, builders = starting_point.config, starting_point.builders
    mesh = make_mesh(fsdp=config.fsdp)
    components = load_pretrained(starting_point)
    initial = restore_state(starting_point, components)
    inputs = open_inputs(config, builders, components, config.steps - starting_point.step)
    training_images = collect_training_images(starting_point, inputs)
    # Compiling checks the device memory, so it precedes filling the caches, which can take hours.
    step_functions = compile_training_steps(starting_point, components, initial, inputs, mesh)
    inputs.fill_caches()
    return create_run(
        starting_point, components, initial, inputs, training_images, step_functions, mesh
    )


def run_training(run: Run, callback_runner: CallbackRunner | None = None) -> int:
    """Runs the training loop. Returns the signal that stopped it early, or 0."""
    callback_runner = callback_runner or CallbackRunner()
    with (
        StopRequest() as stop_request,
        AsyncCheckpointWriter(run.checkpoints) as checkpoint_writer,
        ExitStack() as stack,
    ):
        if distributed.is_primary_process():
            require_condition(
                run.resumed or not run.checkpoints.list_steps(),
                f"Checkpoints have appeared in {run.workdir}. Run the command again to resume.",
            )
            run_directory.write_config(run.workdir, run.config)
            run.checkpoints.remove_incomplete_checkpoints(run.initial_step)
        if run.resumed:
            log.info("Resuming from step %d of %d", run.initial_step, run.config.steps)
        else:
            checkpoint_writer.save_checkpoint(
                0, run.get_checkpoint_arrays(), run.origin, keep=False
            )
            # Wait, so that metrics.jsonl implies a checkpoint.
            checkpoint_writer.check_pending_write(wait=True)
        monitor = None
        if distributed.is_primary_process():
            if run.config.wandb_project:
                log_to_wandb = stack.enter_context(open_wandb_run(run.config, run.workdir))
                callback_runner.callbacks.insert(0, log_to_wandb)
            monitor = stack.enter_context(
                Monitor(run.workdir, run.config, run.initial_step, callback_runner)
            )
        stop_signal = _run_training_loop(
            run, monitor, checkpoint_writer, stop_request, callback_runner
        )
    if not stop_signal:
        run.save_concepts()
    distributed.wait_at_barrier()  # wait until the primary process has written
    return stop_signal


def _run_training_loop(
    run: Run,
    monitor: Monitor | None,
    checkpoint_writer: AsyncCheckpointWriter,
    stop_request: StopRequest,
    callback_runner: CallbackRunner,
) -> int:
    config = run.config
    untrained_metrics = None if run.initial_step else average_records([run.dry_run_step(1)])
    evaluation = run.run_validation()
    if monitor:
        monitor.start_reporting(untrained_metrics, evaluation)
    accumulator = MetricAccumulator(run.initial_step, run.unlogged)
    with ExitStack() as profile_stack:
        for step, batch in enumerate(
            run.iterate_batches(run.initial_step, config.steps), start=run.initial_step + 1
        ):
            if monitor and step == config.profile_step:
                jax.block_until_ready(run.state)
                profile_stack.enter_context(profiler.record_trace(run.workdir))
            accumulator.add_metrics(run.train_step(step, batch))
            if config.profile_step and step == config.profile_step + profiler.TRACE_STEP_COUNT:
                jax.block_until_ready(run.state)
                profile_stack.close()
            if monitor:
                monitor.progress_bar.update()
            checkpoint_writer.check_pending_write()

            is_last_step = step == config.steps
            should_keep, should_save, should_evaluate, should_log = (
                bool(config[key]) and step % config[key] == 0
                for key in ("keep_every", "checkpoint_every", "eval_every", "log_every")
            )
            should_save = should_save or should_keep or is_last_step
            if should_save or should_evaluate or should_log:
                record = accumulator.pop_record(config.batch_size)
                evaluation = run.run_validation() if should_evaluate or is_last_step else None
                if monitor:
                    monitor.log_step(step, record, evaluation)
                accumulator.restart_clock()
            if callback_runner.error is not None:
                stop_request.request_stop()
            stop_signal = stop_request.get_agreed_signal()
            if should_save or stop_signal:
                unlogged_records = accumulator.get_unlogged_records()
                _check_divergence(run, step)
                if monitor:
                    monitor.metrics.flush()
                checkpoint_writer.save_checkpoint(
                    step,
                    run.get_checkpoint_arrays(),
                    run.origin | {"unlogged": unlogged_records},
                    should_keep,
                )
            if stop_signal and not is_last_step:
                log.info("Stopping at step %d. The same command resumes from there.", step)
                return stop_signal
    return 0


def _check_divergence(run: Run, step: int) -> None:
    """Raises `UserError` if the next steps would all be non-finite.

    A finite update can make the weights diverge, which only the steps after it reveal.
    """
    if all(
        run.dry_run_step(step + offset)["skipped_steps"]
        for offset in range(1, MAX_CONSECUTIVE_NONFINITE_STEPS + 1)
    ):
        raise make_nonfinite_error(step)
