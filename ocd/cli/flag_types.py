"""Converts the text of flags that several commands share."""

import argparse
from pathlib import Path

from ocd.storage import is_bucket


def parse_local_path(text: str) -> Path:
    if is_bucket(text):
        raise argparse.ArgumentTypeError("give a local path here; a bucket can be mounted")
    return Path(text).expanduser()  # a shell leaves the tilde in --out=~/x
