"""Reads the config and tensor files of diffusers and transformers, with neither library."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, load_file

from ocd.errors import UserError
from ocd.storage import is_bucket

Options = dict[str, Any]


def read_json(path: Path) -> Options:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Fetch or restore it again.") from error


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return load(path.read_bytes()) if is_bucket(path) else load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error


def read_options(
    path: Path, defaults: Options, fixed: Options, ignored_keys: Collection[str] | None = None
) -> Options:
    """Returns the value in `path` of each key in `defaults`, which old files may lack.

    A key in `fixed` is implemented for that value only. If `ignored_keys`, the keys that have no
    effect, is given, every other key must have a falsy value.
    """
    config = read_json(path)
    for key, value in config.items():
        if key in defaults:
            implemented = type(value) is type(defaults[key])
        elif key in fixed:
            implemented = value == fixed[key]
        else:
            implemented = (
                ignored_keys is None or key in ignored_keys or key.startswith("_") or not value
            )
        require_implemented(implemented, path, key, value)
    return {key: config.get(key, default) for key, default in defaults.items()}


def require_implemented(implemented: bool, path: Path, key: str, value: Any) -> None:
    if not implemented:
        raise UserError(
            f"{path} has {key}={value!r}, which is not implemented. Use Stable Diffusion 1.x and "
            "DINO or DINOv2 in a size up to L, or models of the same form."
        )
