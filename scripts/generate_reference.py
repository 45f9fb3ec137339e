"""Generates docs/reference/ from the parser, the config schema and the docstrings.

Run it with `make reference`. It imports neither JAX nor PyTorch: Griffe parses the source.
"""

import argparse
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import griffe

from ocd.cli import parser
from ocd.config.schema import SCHEMA
from ocd.config.schema.key import ConfigKey

ROOT = Path(__file__).resolve().parent.parent
OUTPUT_DIRECTORY = ROOT / "docs/reference"
PUBLIC_MODULES = ("ocd", "ocd.config", "ocd.metrics", "ocd.pytorch", "ocd.pytorch.perceptual")
MAX_SIGNATURE_WIDTH = 88


def format_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Returns a Markdown table, with each cell on one line."""
    header = list(header)
    lines = [
        " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row)
        for row in (header, ["---"] * len(header), *rows)
    ]
    return "\n".join(f"| {line} |" for line in lines)


def escape_text(text: str) -> str:
    """Escapes `<` outside code spans, where Markdown would read it as HTML."""
    return re.sub(r"(`[^`]*`)|<", lambda match: match[1] or "&lt;", text)


def format_argument(action: argparse.Action) -> tuple[str, str]:
    """Returns the syntax and the description of a command's argument."""
    value = str(action.metavar or action.dest.upper())
    if action.choices:
        value = "{" + ",".join(action.choices) + "}"
    if not action.option_strings:
        syntax = {"*": f"`[{value}...]`", "+": f"`{value}...`"}.get(str(action.nargs), f"`{value}`")
    else:
        suffix = "" if action.nargs == 0 else f"={value}"
        syntax = ", ".join(f"`{flag}{suffix}`" for flag in action.option_strings)
    description = escape_text((action.help or "") % vars(action))
    if action.required and action.option_strings:
        description += " (required)"
    elif type(action.default) in (int, float) and "%(default)" not in (action.help or ""):
        description += f" (default: {action.default})"
    return syntax, description


def render_cli() -> Iterator[str]:
    """Yields the blocks of the command line reference."""
    yield "# Commands"
    yield "`ocd COMMAND --help` prints the same text, and `ocd --version` prints the version."
    # argparse has no public interface for listing a parser's arguments.
    commands = next(a for a in parser._build_parser()._actions if a.dest == "command")
    assert isinstance(commands, argparse._SubParsersAction)
    for name, command in commands.choices.items():
        yield f"## ocd {name}"
        yield command.description
        for group in command._action_groups:
            actions = [action for action in group._group_actions if action.dest != "help"]
            if group.description:
                yield group.description
            if actions:
                header = [group.title.capitalize(), "Description"]
                yield format_table(header, map(format_argument, actions))
        if command.epilog:
            yield command.epilog


def format_valid_values(key: ConfigKey) -> str:
    """Returns the choices of `key`, or its type and range."""
    if key.choices:
        choices = [*key.choices, "module:attribute"] if key.importable else key.choices
        return ", ".join(f"`{choice}`" for choice in choices)
    type_name = "tuple of int" if isinstance(key.default, tuple) else type(key.default).__name__
    if isinstance(key.default, bool | str | dict):
        return type_name
    if key.range is None:
        return f"{type_name}, above 0"
    minimum, maximum = key.range
    if math.isinf(maximum):
        return type_name if math.isinf(minimum) else f"{type_name}, at least {minimum}"
    return f"{type_name}, {minimum} to {maximum}"


def format_key(key: ConfigKey) -> list[str]:
    """Returns the table row of `key`."""
    traits = [trait for trait in ("inherited", "resumable") if getattr(key, trait)]
    description = escape_text(key.description)
    if traits:
        description += f" *{', '.join(traits).capitalize()}.*"
    return [f"`{key.name}`", f"`{key.default!r}`", format_valid_values(key), description]


def render_config() -> Iterator[str]:
    """Yields the blocks of the config reference, with one table for each section."""
    yield "# Config keys"
    yield (
        "Set a key with `--config.KEY=VALUE`. The defaults are those of\n"
        "`ocd.config.default_config()`, which a [preset](../training.md#configs) changes.\n"
        "The `finetune` preset takes an *inherited* key from the model in `init_from`.\n"
        "A *resumable* key may change when a run [resumes](../training.md#resuming)."
    )
    sections: dict[str, list[ConfigKey]] = {}
    for key in SCHEMA.values():
        section = key.name.partition(".")[0] if "." in key.name else "Top level"
        sections.setdefault(section, []).append(key)
    for section, keys in sections.items():
        yield f"## {section}"
        yield format_table(["Key", "Default", "Values", "Description"], map(format_key, keys))


def format_signature(name: str, function: griffe.Function) -> str:
    """Returns a code block with the signature of `function`, called as `name`."""
    prefixes = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    parameters: list[str] = []
    for parameter in function.parameters:
        if parameter.name == "self":
            continue
        has_star = any(text.startswith("*") for text in parameters)
        if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
            parameters.append("*")
        text = prefixes.get(parameter.kind, "") + parameter.name
        if parameter.annotation:
            text += f": {parameter.annotation}"
        if parameter.default is not None and parameter.kind not in prefixes:
            text += f" = {parameter.default}"
        parameters.append(text)
    returns = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    signature = f"{name}({', '.join(parameters)}){returns}"
    if len(signature) > MAX_SIGNATURE_WIDTH:
        signature = f"{name}(\n" + "".join(f"    {text},\n" for text in parameters) + f"){returns}"
    return f"```py\n{signature}\n```"


def render_docstring(member: griffe.Object | griffe.Alias) -> Iterator[str]:
    """Yields the blocks of a Google-style docstring."""
    if not member.docstring:
        return
    for section in member.docstring.parse("google", warnings=False):
        match section.kind.value:
            case "text":
                yield escape_text(section.value)
            case "admonition" if section.value.kind == "example":
                yield f"```pycon\n{section.value.contents}\n```"
            case "admonition":
                yield f"{section.title}: {escape_text(section.value.contents)}"
            case "parameters" | "attributes" as kind:
                rows = [(f"`{item.name}`", escape_text(item.description)) for item in section.value]
                yield format_table([kind.capitalize(), "Description"], rows)
            case "raises":
                for item in section.value:
                    yield f"Raises `{item.annotation}`: {escape_text(item.description)}"
            case "returns" | "yields" as kind:
                text = " ".join(item.description for item in section.value)
                yield f"{kind.capitalize()}: {escape_text(text)}"
            case kind:
                raise ValueError(f"The docstring of {member.path} has an unsupported {kind=}.")


def is_method_alias(attribute: griffe.Attribute) -> bool:
    """Returns whether `attribute` is another name for a method, as in `forward = encode`."""
    assert attribute.parent is not None
    method = attribute.parent.members.get(str(attribute.value))
    return "class-attribute" in attribute.labels and isinstance(method, griffe.Function)


def render_member(path: str, member: griffe.Object | griffe.Alias, level: int) -> Iterator[str]:
    """Yields the entry of a function, a property, or a class with its public methods."""
    target = member.final_target if isinstance(member, griffe.Alias) else member
    yield f"{'#' * level} `{path}`"
    function = target.members.get("__init__") if target.is_class else target
    if isinstance(function, griffe.Function):
        yield format_signature(member.name, function)
    yield from render_docstring(target)
    if target.is_class:
        for name, child in target.members.items():
            if name.startswith("_") and name != "__call__":
                continue
            if child.is_function or "property" in child.labels:
                yield from render_member(f"{path}.{name}", child, level + 1)
            elif isinstance(child, griffe.Attribute) and is_method_alias(child):
                yield f"{'#' * (level + 1)} `{path}.{name}`"
                yield f"The same as `{child.value}`."


def render_api() -> Iterator[str]:
    """Yields the blocks of the Python reference: each module's `__all__`, or else its classes."""
    yield "# Python API"
    yield "[Using a trained model](../usage.md#python) introduces these calls."
    package = griffe.load("ocd", search_paths=[ROOT], allow_inspection=False)
    for path in PUBLIC_MODULES:
        module = package.modules_collection[path]
        yield f"## `{path}`"
        yield from render_docstring(module)
        classes = [name for name, m in module.members.items() if not m.is_alias and m.is_class]
        for name in module.exports or classes:
            if not module[name].is_module:
                yield from render_member(f"{path}.{name}", module[name], level=3)


def render_pages() -> dict[str, str]:
    """Returns the Markdown of each reference page, by file name."""
    notice = "<!-- Generated by `make reference`. Edit the code, not this file. -->"
    pages = {"cli.md": render_cli(), "config.md": render_config(), "api.md": render_api()}
    return {name: "\n\n".join([*blocks, notice]) + "\n" for name, blocks in pages.items()}


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for file_name, markdown in render_pages().items():
        (OUTPUT_DIRECTORY / file_name).write_text(markdown, "utf-8")
