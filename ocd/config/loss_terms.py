"""Parses the config key `losses`, which adds terms to the objective."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ocd.config.components import is_import_path
from ocd.errors import UserError

TERM_KEY = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
EXAMPLE = '{"name": "my_lab:compute_entropy_loss", "weight": 0.1, "kwargs": {}}'


@dataclass(frozen=True)
class LossTermConfig:
    name: str  # an import path
    weight: float = 1.0
    kwargs: dict[str, Any] = field(default_factory=dict)


def parse_loss_terms(losses: Mapping[str, Any]) -> dict[str, LossTermConfig]:
    """Returns the validated terms in the order of their keys, which fixes the order of the sum."""
    return {key: _parse_term(key, losses[key]) for key in sorted(losses)}


def _parse_term(key: str, values: Any) -> LossTermConfig:
    if not TERM_KEY.fullmatch(key):
        raise UserError(f"losses has the key {key!r}. Use letters, digits and underscores.")
    try:
        term = LossTermConfig(**values)
    except TypeError as error:
        raise UserError(f"losses.{key} is {values!r}, but must have the form {EXAMPLE}.") from error
    if not (isinstance(term.name, str) and is_import_path(term.name)):
        raise UserError(f"losses.{key}.name is {term.name!r}, but must be 'module:function'.")
    if type(term.weight) not in (int, float) or not math.isfinite(term.weight):
        raise UserError(f"losses.{key}.weight is {term.weight!r}, but must be a finite number.")
    if not isinstance(term.kwargs, dict):
        raise UserError(f"losses.{key}.kwargs is {term.kwargs!r}, but must be a dictionary.")
    return term
