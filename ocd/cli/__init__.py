"""The `ocd` command: its parser, and one module for each command."""

from ocd.cli.dispatch import main

__all__ = ["main"]
