"""Builds the default config from the schema. A preset changes some of its keys."""

import copy
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from ocd.config.schema import SCHEMA

DEFAULT_EMPHASIS_WEIGHT = 2.0


def default_config() -> ConfigDict:
    """Returns a new config with every key at its default. It is locked against unknown keys.

    Example:
        >>> config = default_config()
        >>> config.slots.count = 11
    """
    # A dictionary such as `backbone.kwargs` stays one value, whose keys are not locked.
    config = ConfigDict(convert_dict=False)
    for key in SCHEMA.values():
        *section_names, field_name = key.name.split(".")
        section = config
        for name in section_names:
            if name not in section:
                section[name] = ConfigDict(convert_dict=False)
            section = section[name]
        section[field_name] = copy.copy(key.default)
    return config.lock()


def unset_inherited_keys(config: ConfigDict) -> ConfigDict:
    """Sets the inherited keys to None, so that they take their values from `init_from`."""
    config.update_from_flattened_dict({key.name: None for key in SCHEMA.values() if key.inherited})
    return config


def flatten_config(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the value of each key."""
    for key, value in config.items():
        if isinstance(value, ConfigDict) and prefix + key not in SCHEMA:
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
