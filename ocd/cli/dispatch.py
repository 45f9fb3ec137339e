"""Parses the command line, runs the command's module, and turns errors into exit statuses.

Each command is the module `ocd.cli.<command>`, with a function `run_command(args)`. Those modules
import JAX only after they have validated the arguments, so that a mistake is reported at once.
"""

import atexit
import gc
import importlib
import logging
import os
import sys
import threading
import traceback

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ocd.cli.parser import parse_arguments
from ocd.errors import UserError
from ocd.storage import is_transient_error

EXIT_USER_ERROR = 1
EXIT_RETRYABLE = 3  # a crash, or the loss of another host or of the network
EXIT_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> int:
    """Runs the command in `argv`, by default `sys.argv[1:]`, and returns its exit status."""
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    atexit.register(_skip_final_collection)
    tqdm.set_lock(threading.RLock())  # the default lock starts a resource tracker process
    # The hub library logs two lines for each retry. A failure is reported once, below.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    log = logging.getLogger("ocd")
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO if os.environ.get("OCD_HOST", "0") == "0" else logging.WARNING)
    log.propagate = False  # absl, under TFDS and Orbax, puts a handler of its own on the root
    try:
        with logging_redirect_tqdm([log]):
            importlib.import_module(f"ocd.cli.{args.command}").run_command(args)
    except (UserError, OSError) as error:
        print(f"ocd: {error}", file=sys.stderr)
        is_retryable = _is_multi_host() and is_transient_error(error)
        return _exit_if_multi_host(EXIT_RETRYABLE if is_retryable else EXIT_USER_ERROR)
    except KeyboardInterrupt:
        message = "ocd: interrupted."
        if args.command == "train":
            message += " The same command resumes from the last checkpoint."
        print(message, file=sys.stderr)
        return _exit_if_multi_host(EXIT_INTERRUPTED)
    except Exception:
        if not _is_multi_host():
            raise
        traceback.print_exc()
        return _exit_if_multi_host(EXIT_RETRYABLE)
    finally:
        log.removeHandler(handler)
    return 0


def _skip_final_collection() -> None:
    """Saves the 0.3 s that Python takes at exit to collect JAX's objects."""
    if "torch" not in sys.modules:  # its Triton would report each uncollected object as a leak
        gc.freeze()


def _is_multi_host() -> bool:
    return bool(os.environ.get("OCD_CLUSTER") or os.environ.get("OCD_COORDINATOR"))


def _exit_if_multi_host(status: int) -> int:
    """Returns `status`, or on several hosts exits with it at once.

    At a normal exit JAX would wait for the other hosts, which are waiting for this one.
    """
    if _is_multi_host():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status
