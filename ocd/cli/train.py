"""`ocd train`: trains a model, or resumes its run."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import ocd
from ocd.cli.arguments import load_config
from ocd.runtime.allocator import retain_freed_memory
from ocd.storage import to_path


def run_command(args: Namespace) -> None:
    preset_name, config = load_config(args)
    workdir = args.workdir or Path("runs", preset_name)
    from ocd.runtime import distributed
    from ocd.runtime.startup import initialize_jax

    _hide_closed_loop_errors()
    with retain_freed_memory():  # before JAX starts its threads, which then share one malloc arena
        initialize_jax()
        ocd.train(config, workdir, trust_code=args.trust_code)
    if distributed.is_primary_process():
        print(to_path(workdir) / "report.html")


def _hide_closed_loop_errors() -> None:
    """Hides one traceback for each array that is still being written when a checkpoint fails.

    Orbax closes its event loop at the first error, which is reported. TensorStore then cannot
    deliver the other writes' results, until the process exits.
    """
    report_error = sys.unraisablehook

    def report_other_error(error: Any) -> None:
        if str(error.exc_value) != "Event loop is closed":
            report_error(error)

    sys.unraisablehook = report_other_error
