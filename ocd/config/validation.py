"""Validates a config before any expensive work starts."""

import math
from numbers import Integral
from typing import Any

from ml_collections import ConfigDict

from ocd.config.components import is_import_path
from ocd.config.defaults import flatten_config
from ocd.config.loading import check_type
from ocd.config.loss_terms import parse_loss_terms
from ocd.config.schema import SCHEMA
from ocd.config.schema.constants import (  # noqa: F401 (callers import them with the checks)
    MAX_GUIDANCE,
    MAX_RESOLUTION,
    MAX_SEED,
    MAX_SLOTS,
    PROMPT_REGISTERS,
)
from ocd.errors import UserError

MAX_INTEGER = 2**53  # flags are parsed as floats, which are exact up to this
CHOICES = {key.name: key.choices for key in SCHEMA.values() if key.choices}
RANGES = {key.name: key.range for key in SCHEMA.values() if key.range}


def require_condition(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def check_range(name: str, value: float, low: float, high: float) -> None:
    limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    try:
        require_condition(low <= value <= high, f"{name} is {value}, but must be {limits}.")
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} is {value!r}, but must be a number, {limits}.") from error


def check_integer(name: str, value: int, low: float, high: float) -> None:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    require_condition(is_integer, f"{name} is {value!r}, not a whole number.")
    check_range(name, value, low, high)


def check_config(config: ConfigDict) -> None:
    """Runs the checks that import no component. ocd/method/compatibility.py has the others."""
    for key, value in flatten_config(config):
        _check_value(key, value)
    parse_loss_terms(config.losses)

    check_range("diffusion.mask_t", config.diffusion.mask_t, 0, config.diffusion.steps - 1)
    check_range("sampling.steps", config.sampling.steps, 1, config.diffusion.steps)
    require_condition(
        config.latent == "features" or not config.latent_channels,
        "latent_channels applies to latent=features only. Set it to 0.",
    )
    require_condition(
        config.latent == "vae" or not config.latent_scale,
        "latent_scale applies to latent=vae only. Set it to 0.",
    )
    require_condition(
        not 0 < config.inference.resolution < config.data.size,
        f"inference.resolution must be 0, or at least data.size ({config.data.size}).",
    )
    _check_registers(config.registers)
    check_guidance(config, config.sampling.guidance != 1)


def _check_value(key: str, value: Any) -> None:
    check_type(key, value)
    if key in CHOICES:
        is_importable = SCHEMA[key].importable
        alternative = ", or an import path, 'module:attribute'" if is_importable else ""
        require_condition(
            value in CHOICES[key] or (is_importable and is_import_path(value)),
            f"{key} is '{value}', but must be one of: {', '.join(CHOICES[key])}{alternative}.",
        )
    if isinstance(value, None | str | bool | dict):
        return
    for number in value if isinstance(value, tuple | list) else [value]:
        if key in RANGES:
            check_range(key, number, *RANGES[key])
        else:
            require_condition(number > 0, f"{key} is {value}, but must be above 0.")
        if isinstance(number, int):
            require_condition(
                number <= MAX_INTEGER, f"{key} is {value}, but must be at most {MAX_INTEGER}."
            )


def check_guidance(config: ConfigDict, guided: bool) -> None:
    require_condition(
        not guided or config.denoiser.unconditional or config.conditioning_dropout > 0,
        "Guidance and emphasis need an unconditional model. A denoiser with cross-attention trains "
        "one with --config.conditioning_dropout=0.1, and another denoiser with "
        "--config.denoiser.unconditional=true. Train with that, or use a guidance of 1 and no "
        "emphasis.",
    )


def _check_registers(registers: ConfigDict) -> None:
    require_condition(
        (registers.kind == "learned") == (registers.count > 0),
        f"registers.count is {registers.count}, but registers.kind is {registers.kind}. The count "
        "says how many to learn with registers.kind=learned, and must otherwise be 0.",
    )
