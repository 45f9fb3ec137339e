"""The declaration of one config key."""

from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class ConfigKey:
    """One config key.

    Attributes:
        name: The dotted path, as in `--config.NAME=VALUE`.
        default: The default, whose type is the key's type. A stored run takes it if it lacks the
            key, so a new key's default must leave results unchanged.
        description: One sentence of Markdown, for users.
        choices: The valid values of a string. Without choices, any string is valid.
        importable: Whether an import path, `module:attribute`, is valid besides the choices.
        range: The inclusive bounds of a number, or of each element of a tuple. Without a range,
            a number must be above 0.
        inherited: Whether finetuning takes the value from the model in `init_from`. These keys
            define the model, and how it is meant to be trained and sampled.
        resumable: Whether the value may change when a run resumes. These keys change neither the
            model nor its batches. Moved data and weights are verified by their fingerprints.
        automatic: Whether None is valid, and lets training choose the value.
    """

    name: str
    default: bool | int | float | str | tuple[int, ...] | dict[str, Any]
    description: str
    _: KW_ONLY
    choices: tuple[str, ...] = ()
    importable: bool = False
    range: tuple[float, float] | None = None
    inherited: bool = False
    resumable: bool = False
    automatic: bool = False
