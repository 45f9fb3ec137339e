"""Content hashes that identify inputs and outputs independently of their paths."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ocd.storage import hash_json


def hash_file(path: Path) -> str:
    """Returns the SHA-256 of a local or bucket file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_arrays(tree: Any) -> str:
    """Returns a hash of the keys, shapes and values of a pytree of arrays."""
    import jax  # `ocd search` hashes files without it

    return hash_json(
        [
            (jax.tree_util.keystr(key), leaf.shape, hashlib.sha256(np.ravel(leaf)).hexdigest())
            for key, leaf in jax.tree.leaves_with_path(tree)
        ]
    )
