"""Records where an input is, relative to an output directory, so that both can move together."""

import os
from pathlib import Path

from ocd.outputs.redaction import redact_paths
from ocd.storage import to_path


def get_relative_location(path: Path, directory: Path) -> str:
    """Resolves symbolic links first, since the file system does so before it applies `..`."""
    return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()


def make_portable_location(name: str, directory: Path) -> str:
    """Returns a local path as `./` and its path from `directory`, and a hub name unchanged.

    A bucket's name is redacted, so that its location has to be given again.
    """
    if (path := Path(name).expanduser()).exists():
        return f"./{get_relative_location(path, directory)}"
    return redact_paths(name)


def resolve_portable_location(location: str, directory: Path) -> str:
    """Inverts `make_portable_location`."""
    return str(to_path(directory / location).resolve()) if location.startswith("./") else location
