"""Runs one benchmark: `python -m benchmarks [COMMAND] [ARGUMENTS]`."""

import sys
from importlib import import_module

from benchmarks.commands import COMMANDS

if __name__ == "__main__":
    argv = sys.argv[1:]
    command = argv.pop(0) if argv and argv[0] in COMMANDS else "speed"
    # Only that command is imported, because `speed` leaves the device to its subprocesses.
    import_module(f"benchmarks.commands.{command}").main(argv)
