"""A run directory's config.json. docs/training.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import ocd
from ocd.config.components import find_import_paths
from ocd.config.defaults import default_config
from ocd.config.validation import check_config
from ocd.errors import UserError
from ocd.storage import write_atomically
from ocd.weights.files import read_json

FORMAT_VERSION = 1


def write_config(directory: Path, config: ConfigDict) -> None:
    content = {"format_version": FORMAT_VERSION, "ocd_version": ocd.__version__, **config.to_dict()}
    write_atomically(directory / "config.json", json.dumps(content, indent=2) + "\n")


def read_config(directory: Path) -> ConfigDict:
    return parse_stored_config(read_config_values(directory), str(directory / "config.json"))


def read_config_values(directory: Path) -> dict[str, Any]:
    """Returns the stored keys of a run's config, which are not validated."""
    values = read_json(path := directory / "config.json")
    if not isinstance(version := values.pop("format_version", None), int):
        raise UserError(f"{path} is not a run's config. Give the directory that training wrote.")
    if version > FORMAT_VERSION:
        raise UserError(f"A newer ocd wrote {directory}. Upgrade ocd to open it.")
    values.pop("ocd_version", None)
    return values


def parse_stored_config(values: dict[str, Any], source: str) -> ConfigDict:
    """Returns the validated config of `values`, which were read from the file `source`."""
    config = merge_with_defaults(values, source)
    with _report_damage(source):
        check_config(config)
    return config


def merge_with_defaults(values: dict[str, Any], source: str) -> ConfigDict:
    """Returns the config of `values` without validating it, so that no component is looked up."""
    config = default_config()
    with _report_damage(source):
        config.update(values)
        find_import_paths(config)  # raises if a component's name is missing or not a string
    return config


@contextmanager
def _report_damage(source: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{source} is damaged, or is from a newer ocd: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{source} is damaged, or is from a newer ocd: {error!r}") from error
