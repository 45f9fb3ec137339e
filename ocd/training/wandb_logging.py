"""Sends a run's metrics to Weights & Biases, through a callback."""

import importlib.util
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ml_collections import ConfigDict

from ocd import storage
from ocd.config.validation import require_condition
from ocd.errors import UserError, summarize_error
from ocd.runtime import distributed
from ocd.training.callbacks import Callback
from ocd.training.report import redact_config

RUN_ID_FILE = "wandb_id.txt"


def check_wandb_installed(config: ConfigDict) -> None:
    """Raises `UserError` if the primary process lacks `wandb`. Every process must call it."""
    if config.wandb_project:
        is_missing = distributed.is_primary_process() and not importlib.util.find_spec("wandb")
        require_condition(
            distributed.all_reduce_and(not is_missing),
            f"wandb_project is '{config.wandb_project}', but the package wandb is not installed. "
            "Install it with `pip install wandb`, or leave out --config.wandb_project.",
        )


@contextmanager
def open_wandb_run(config: ConfigDict, workdir: Path) -> Iterator[Callback]:
    """Starts or continues the W&B run of `workdir`, and yields the callback that logs to it."""
    import wandb

    if RUN_ID_FILE not in storage.list_directory(workdir):
        storage.write_atomically(workdir / RUN_ID_FILE, secrets.token_hex(8) + "\n")
    try:
        run = wandb.init(
            project=config.wandb_project,
            name=workdir.name,
            id=(workdir / RUN_ID_FILE).read_text(encoding="utf-8").strip(),
            resume="allow",
            reinit="create_new",  # leaves a run that the caller has started alone
            config=redact_config(config),
            allow_val_change=True,
            # The console output, the command line and the Git state contain local paths.
            settings=wandb.Settings(
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_save_requirements=False,
            ),
        )
    except wandb.Error as error:
        raise UserError(
            f"Cannot start a W&B run with wandb_project='{config.wandb_project}': "
            f"{summarize_error(error)} Check the name, and run `wandb login` or set "
            "WANDB_MODE=offline."
        ) from error
    exit_code = 1
    try:
        yield lambda step, metrics: run.log(metrics, step=step, commit=True)
        exit_code = 0
    finally:
        run.finish(exit_code)
