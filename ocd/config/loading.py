"""Loads a preset, and applies `--config.KEY=VALUE` flags to it."""

import copy
import difflib
import inspect
import json
import math
import os
import re
import runpy
from collections.abc import Mapping
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ocd.config.defaults import default_config, flatten_config
from ocd.config.schema import SCHEMA
from ocd.errors import UserError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel holds a copy of the checkout's configs/.
PRESET_DIRECTORY = (
    PACKAGE_DIRECTORY / "presets"
    if (PACKAGE_DIRECTORY / "presets").is_dir()
    else PACKAGE_DIRECTORY.parent / "configs"
)
TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    tuple: "a list of whole numbers like 3,1",
    str: "a string",
    dict: 'a JSON dictionary like {"width": 32}',
}
MAX_MAGNITUDE = 3.4e38  # a larger number is infinite in float32
OPTIONAL_LIMITS = ("cache_limit_gb", "optimizer.clip")  # infinity disables these


def preset(spec: str | os.PathLike[str], changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns the config that `--config=SPEC --config.KEY=VALUE` gives on the command line.

    Args:
        spec: A preset's name or the path of a `.py` file, optionally followed by `:VARIANT`.
        changes: The values to override, by dotted key. None clears a key that is empty by
            default, such as `data.masks`.

    Raises:
        UserError: If the preset, the variant or a key is unknown, or a value has the wrong type.

    Example:
        >>> config = ocd.preset("photos:best", {"data.dir": "photos", "slots.count": 5})
        >>> config.slots.count
        5
    """
    if not isinstance(changes, Mapping | None):
        raise UserError(f"changes is {changes!r}. Give a dictionary, as in {{'steps': 100}}.")
    config = load_preset(spec)[1]
    for key, value in (changes or {}).items():
        if dictionary_key := _find_dictionary_key(str(key)):
            _set_dictionary_entry(config, dictionary_key, key, value)
            continue
        if _get_default(str(key)) == "" and value is None:
            value = ""
        if isinstance(value, None | bool | bytes | list | tuple | set | Mapping):
            check_type(key, value)  # a string key would accept the text of any of these
        apply_override(
            config, key, os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        )
    return config


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.py"))


def load_preset(spec: str | os.PathLike[str]) -> tuple[str, ConfigDict]:
    """Returns the default run name and the config for `NAME_OR_FILE[:VARIANT]`."""
    text = os.fspath(spec) if isinstance(spec, os.PathLike) else str(spec)
    name, variant = re.findall(r"(?s)(.*\.py(?=:|$)|[^:]*):?(.*)", text)[0]  # paths may have colons
    path = Path(name).expanduser() if name.endswith(".py") else PRESET_DIRECTORY / f"{name}.py"
    if not path.is_file():
        presets = ", ".join(list_presets())
        raise UserError(f"There is no config '{name}'. Give a .py file, or one of: {presets}.")
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        if variant and not inspect.signature(get_config).parameters:
            raise ValueError(f"it has no variants, so leave out ':{variant}'")
        config = default_config()
        config.update((get_config(variant) if variant else get_config()).to_dict())
    except UserError:
        raise
    except Exception as error:  # the file is the user's own code
        raise UserError(f"get_config() in {path} gave no config: {error!r}") from error
    return "_".join(filter(None, [path.stem, variant])), config


def apply_override(config: ConfigDict, key: str, text: str) -> None:
    """Sets `key` from a flag's `text`. Within a dictionary, text that is not JSON is a string."""
    if dictionary_key := _find_dictionary_key(key):
        try:
            entry = json.loads(text)
        except ValueError:
            entry = text
        _set_dictionary_entry(config, dictionary_key, key, entry)
        return
    value_type = type(_get_default(key))
    try:
        value = _parse_value(text, value_type)
    except (ValueError, KeyError) as error:
        raise UserError(
            f"--config.{key} takes {TYPE_DESCRIPTIONS[value_type]}, not '{text}'."
        ) from error
    check_type(key, value)
    config.update_from_flattened_dict({key: value})


def _find_dictionary_key(key: str) -> str | None:
    """Returns the dictionary-valued key that `key` is or is inside, such as `losses`."""
    names = (name for name, default in _get_defaults().items() if isinstance(default, dict))
    return next((name for name in names if f"{key}.".startswith(f"{name}.")), None)


def _set_dictionary_entry(config: ConfigDict, dictionary_key: str, key: str, entry: Any) -> None:
    if config[dictionary_key] is None and key != dictionary_key:
        raise UserError(
            f"This config inherits {dictionary_key} from init_from, so {key} cannot be set alone. "
            f"Give all of {dictionary_key}, as JSON."
        )
    root = {"": copy.deepcopy(config[dictionary_key])}
    *parent_names, name = key.removeprefix(dictionary_key).split(".")
    parent = root
    for parent_name in parent_names:
        parent = parent.setdefault(parent_name, {})
        if not isinstance(parent, dict):
            raise UserError(f"Cannot set {key}: {parent_name} is {parent!r}, not a dictionary.")
    parent[name] = entry
    check_type(dictionary_key, root[""])
    config.update_from_flattened_dict({dictionary_key: root[""]})


def check_type(key: str, value: Any) -> None:
    """Raises `UserError` unless `value` has the type of the key's default, and is finite."""
    if value is None and key in SCHEMA and SCHEMA[key].automatic:
        return
    value_type = type(_get_default(key))
    if not (_has_type(value, value_type) or (key in OPTIONAL_LIMITS and value == math.inf)):
        raise UserError(f"{key} is {value!r}, but must be {TYPE_DESCRIPTIONS[value_type]}.")


def _has_type(value: Any, value_type: type) -> bool:
    if value_type is tuple:  # JSON stores a tuple as a list
        is_sequence = isinstance(value, tuple | list) and len(value) > 0
        return is_sequence and all(_has_type(element, int) for element in value)
    if value_type is dict:
        return isinstance(value, dict) and _is_json(value)
    if value_type in (int, float):
        is_number = isinstance(value, Integral if value_type is int else Real)
        return is_number and not isinstance(value, bool) and abs(value) <= MAX_MAGNITUDE
    return isinstance(value, value_type)


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(entry) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, None | int | str)


@cache
def _get_defaults() -> dict[str, Any]:
    return dict(flatten_config(default_config()))


def _get_default(key: str) -> Any:
    defaults = _get_defaults()
    if key not in defaults:
        suggestions = difflib.get_close_matches(key, defaults, n=1)
        suggestions += [known for known in defaults if key in known.split(".")]
        hint = (
            f"Did you mean '{suggestions[0]}'?"
            if suggestions
            else "ocd/config/schema/ lists the keys."
        )
        raise UserError(f"There is no config key '{key}'. {hint}")
    return defaults[key]


def _parse_value(text: str, value_type: type) -> Any:
    if value_type is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if value_type is tuple:
        return tuple(_parse_value(element, int) for element in text.strip("()[], ").split(","))
    if value_type is int and float(text).is_integer():
        return int(float(text))  # so that 5e5 is a number of steps
    return value_type(text)
