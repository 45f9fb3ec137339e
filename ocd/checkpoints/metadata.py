"""Reads what identifies a run's checkpoints, without importing JAX or reading any weights."""

from pathlib import Path
from typing import Any

from ocd.storage import hash_json, list_directory
from ocd.weights.files import read_json

INCOMPLETE_SUFFIX = ".incomplete"  # of a marker file, as a bucket cannot rename a directory
WEIGHT_ITEMS = ("origin", "trainable", "projection")


def list_checkpoint_steps(run: Path) -> list[int]:
    """Returns the steps of the complete checkpoints, latest first."""
    names = list_directory(run / "checkpoints")
    complete_names = (
        name for name in names if name.isdecimal() and name + INCOMPLETE_SUFFIX not in names
    )
    return sorted(map(int, complete_names), reverse=True)


def read_run_origin(run: Path) -> dict[str, Any]:
    """Returns the identity of the run's data and frozen parts, or {} if it has no checkpoint."""
    steps = list_checkpoint_steps(run)
    return read_json(run / f"checkpoints/{steps[0]}/origin/metadata") if steps else {}


def read_weights_fingerprint(run: Path, step: int) -> str | None:
    """Returns `Checkpoint.fingerprint`, or None if `step` has no stored checksums."""
    try:
        checksums = read_json(run / f"checkpoints/{step}/checksums.json")
    except FileNotFoundError:
        return None
    return hash_json({k: crc for k, crc in checksums.items() if k.split("/")[0] in WEIGHT_ITEMS})
