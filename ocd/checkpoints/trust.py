"""A stored config that names an import path is code, and loads only if the user trusts it."""

from collections.abc import Collection

from ml_collections import ConfigDict

from ocd.config.components import find_import_paths
from ocd.errors import UserError


def check_trust_code(trust_code: object) -> None:
    """Rejects a value such as "false", which would count as True."""
    if not isinstance(trust_code, bool):
        raise UserError(f"trust_code is {trust_code!r}, but must be True or False.")


def require_trusted_paths(
    config: ConfigDict, source: object, trusted_paths: Collection[str] = ()
) -> None:
    """Raises `UserError` if `config`, read from `source`, names any other import path."""
    lines = [
        f"{key!r}: {path!r}"
        for key, path in find_import_paths(config).items()
        if path not in trusted_paths
    ]
    if lines:
        heading = (
            f"The config of {source} names Python code, which loading it would run. If you trust "
            "that code, add --trust_code, or trust_code=True in Python."
        )
        raise UserError("\n  ".join([heading, *lines]))
