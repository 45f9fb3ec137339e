"""Removes absolute paths, which contain user names, from files that users share."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

ABSOLUTE_PATH_PATTERN = re.compile(r"/|~|\.\./|gs://")


def redact_paths(value: Any) -> Any:
    """Returns a JSON-like `value` in which each absolute path is `./` and its last component.

    A path under the home directory starts with `~` instead, so it still resolves for its owner.
    """
    if isinstance(value, dict):
        return {key: redact_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(redact_paths, value))
    if not isinstance(value, str) or not ABSOLUTE_PATH_PATTERN.match(value):
        return value
    path, home = PurePosixPath(value), Path.home()
    if home.name and path.is_relative_to(home):
        path = "~" / path.relative_to(home)
    if path.parts[0] == "~" and home.name not in path.parts:
        return str(path)
    return f"./{path.name}"
