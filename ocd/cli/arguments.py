"""Turns the arguments that several commands share into a config, a model or a directory."""

import gc
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import ocd
from ocd.config import loading
from ocd.storage import to_path


def load_config(args: Namespace) -> tuple[str, ConfigDict]:
    """Returns the name of the `--config` preset, and its config with the overrides applied."""
    name, config = loading.load_preset(args.config)
    for key, text in args.overrides:
        loading.apply_override(config, key, text)
    return name, config


def load_model(args: Namespace) -> "ocd.Model":
    """Initializes JAX for this process, and loads MODEL."""
    with _pause_garbage_collection():
        from ocd.runtime.startup import initialize_jax, select_trace_cache

        initialize_jax()
        with select_trace_cache(args.trust_code):
            return ocd.load(
                args.model,
                args.backbone,
                args.base,
                precision=args.precision,
                step=args.step,
                trust_code=args.trust_code,
            )


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Imports create many objects and little garbage, so collections only delay them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # with `unfreeze`, moves the new objects to the oldest generation unscanned
        gc.unfreeze()
        gc.enable()


def get_encode_options(args: Namespace) -> dict[str, Any]:
    """Returns the keyword arguments for `Model.encode`."""
    return {name: getattr(args, name) for name in ("slots", "seed", "resolution", "refine")}


def get_results_directory(args: Namespace) -> Path | None:
    """Returns `--out`, checked before the evaluation starts."""
    from ocd.outputs.directory import check_output_directory

    if not args.out:
        return None
    directory = to_path(args.out)
    check_output_directory(directory)
    return directory
