"""Decides whether a launch starts a run or continues one."""

import copy
import json
from pathlib import Path

from ml_collections import ConfigDict

from ocd.checkpoints.loader import ModelLoader
from ocd.checkpoints.manager import CheckpointManager
from ocd.checkpoints.run_directory import read_config
from ocd.checkpoints.trust import check_trust_code, require_trusted_paths
from ocd.config.components import COMPONENT_SECTIONS, find_import_paths
from ocd.config.defaults import default_config, flatten_config
from ocd.config.loading import check_type
from ocd.config.loss_terms import parse_loss_terms
from ocd.config.schema import SCHEMA
from ocd.errors import UserError
from ocd.storage import list_directory, to_path

RESUMABLE_KEYS = {key.name for key in SCHEMA.values() if key.resumable}
AUTOMATIC_KEYS = {key.name for key in SCHEMA.values() if key.automatic}
NEW_RUN = "To start a new run, give another --workdir."


def has_existing_run(workdir: Path) -> bool:
    """Returns whether `workdir` has a run to resume. Raises `UserError` if it has other files."""
    if workdir.is_file():
        raise UserError(f"{workdir} is a file. {NEW_RUN}")
    if not (names := {name for name in list_directory(workdir) if not name.startswith(".")}):
        return False
    if "config.json" not in names:
        raise UserError(f"{workdir} holds files, but no run. {NEW_RUN}")
    read_config(workdir)
    # A run writes its first checkpoint before its log, so the log is checked first.
    if not (steps := CheckpointManager(workdir).list_steps()) and "metrics.jsonl" in names:
        raise UserError(f"The run in {workdir} has lost its checkpoints. {NEW_RUN}")
    return bool(steps)


def resolve_inherited_keys(
    config: ConfigDict, workdir: Path | None = None, trust_code: bool = False
) -> ConfigDict:
    """Fills the keys that are None from the run in `workdir`, or else from `init_from`.

    An import path that `config` itself does not name needs `trust_code`.
    """
    check_trust_code(trust_code)
    unset_keys = [key for key, value in flatten_config(config) if value is None]
    if set(unset_keys) <= AUTOMATIC_KEYS:
        return config
    if not config.init_from:
        raise UserError("This config takes its model from another. Add --config.init_from=MODEL.")
    given_paths = _list_import_paths(_fill_keys(config, unset_keys, default_config()))
    if workdir is None or not has_existing_run(workdir):
        source = ModelLoader(config.init_from, trust_code=trust_code, trusted_paths=given_paths)
        return _fill_keys(config, unset_keys, source.config)
    config = _fill_keys(config, unset_keys, read_config(workdir))
    if not trust_code:
        require_trusted_paths(config, workdir, given_paths)
    return config


def _list_import_paths(config: ConfigDict) -> list[str]:
    """Returns the import paths of a config that has not been validated yet."""
    for key in ("losses", *(f"{section}.name" for section in COMPONENT_SECTIONS)):
        check_type(key, config[key])
    parse_loss_terms(config.losses)
    return list(find_import_paths(config).values())


def _fill_keys(config: ConfigDict, keys: list[str], source: ConfigDict) -> ConfigDict:
    config = copy.deepcopy(config)
    values = dict(flatten_config(source))
    config.update_from_flattened_dict({key: values[key] for key in keys})
    return config


def resolve_config(config: ConfigDict, workdir: Path, step: int | None) -> ConfigDict:
    """Returns the config to store, with absolute paths and a fixed `optimizer.decay_steps`.

    `step` is that of the checkpoint to resume from, or None for a new run. Raises `UserError` if
    `config` is incompatible with the stored config.
    """
    config = copy.deepcopy(config)
    for key in filter(config.data.get, ("dir", "masks")):
        config.data[key] = str(to_path(config.data[key]))
    if (source := Path(config.backbone.source).expanduser()).is_dir():
        config.backbone.source = str(source.absolute())
    if (base := Path(config.base).expanduser()).is_dir():
        config.base = str(base.absolute())
    if config.init_from and "://" not in config.init_from:
        config.init_from = str(to_path(config.init_from))
    dictionaries = {key: value for key, value in flatten_config(config) if isinstance(value, dict)}
    config.update_from_flattened_dict(json.loads(json.dumps(dictionaries)))  # as they are stored
    optimizer = config.optimizer
    if step is None:
        optimizer.decay_steps = optimizer.decay_steps or config.steps
        return config

    stored = read_config(workdir)
    has_explicit_decay = bool(optimizer.decay_steps)
    optimizer.decay_steps = optimizer.decay_steps or stored.optimizer.decay_steps or config.steps
    if Path(config.init_from).name == Path(stored.init_from).name:  # the two may have moved
        config.init_from = stored.init_from
    config.slots.out_size = config.slots.out_size or stored.slots.out_size
    stored_values = dict(flatten_config(stored))
    changes = [
        f"{key}: {stored_values.get(key)!r} -> {value!r}"
        for key, value in flatten_config(config)
        if key not in RESUMABLE_KEYS and value != stored_values.get(key)
    ]
    if changes:
        heading = f"The run in {workdir} has another config. {NEW_RUN}"
        raise UserError("\n  ".join([heading, *changes]))
    if config.steps < step:
        raise UserError(f"The run in {workdir} is past steps={config.steps}, at {step}. {NEW_RUN}")
    max_steps = max(2 * optimizer.decay_steps, stored.steps)
    # Otherwise a short trial would leave the real run at the schedule's final, tiny rate.
    if optimizer.decay != "constant" and not has_explicit_decay and config.steps > max_steps:
        raise UserError(
            f"The run in {workdir} decays its learning rate by step {optimizer.decay_steps}, so "
            f"most of {config.steps} steps would barely learn. Say where the decay should end "
            f"with --config.optimizer.decay_steps. {NEW_RUN}"
        )
    return config
