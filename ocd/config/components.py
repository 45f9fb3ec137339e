"""Resolves a component's `name`: a built-in key, or an import path `"module:attribute"`."""

import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ml_collections import ConfigDict

from ocd.errors import UserError

IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")
COMPONENT_SECTIONS = ("backbone", "slots", "denoiser", "data")


def is_import_path(name: str) -> bool:
    return bool(IMPORT_PATH.fullmatch(name))


def find_import_paths(config: ConfigDict) -> dict[str, str]:
    """Returns the import paths that `config` names, by dotted key. Nothing is imported."""
    names = {f"{section}.name": config[section].name for section in COMPONENT_SECTIONS}
    names |= {f"losses.{key}.name": term["name"] for key, term in config.losses.items()}
    return {key: name for key, name in names.items() if name and is_import_path(name)}


def import_component(key: str, name: str, built_in: Mapping[str, str] | None = None) -> Any:
    """Returns the object for `name`, which is the value of the config key `key`.

    `built_in` maps short names to import paths. An exception that the module itself raises
    propagates with its traceback.
    """
    module_name, _, attribute_path = (built_in or {}).get(name, name).partition(":")
    try:
        with keep_traceback(f"{key}={name}"):
            component = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports fails
        raise UserError(
            f"{key} is '{name}', but there is no module '{error.name}'. Install it, or add its "
            "directory to PYTHONPATH."
        ) from error
    for attribute in attribute_path.split("."):
        if not hasattr(component, attribute):
            raise UserError(f"{key} is '{name}', but {module_name} has no '{attribute_path}'.")
        component = getattr(component, attribute)
    return component


def check_signature(
    function: Any, description: str, expected: str, /, *args: Any, **kwargs: Any
) -> None:
    """Raises `UserError` unless `function` takes these arguments, which `expected` describes."""
    if not callable(function):
        raise UserError(f"{description} must be a function, but is {function!r}.")
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UserError(f"{description} must take {expected}, but does not: {error}.") from error


@contextmanager
def keep_traceback(description: str) -> Iterator[None]:
    """Wraps an `OSError` of the user's code, which the command line would print as one line."""
    try:
        yield
    except OSError as error:
        raise RuntimeError(f"{description} raised {error!r}") from error
