"""docs/reference/ has an entry for every config key, command, flag and public name."""

import importlib
import inspect
import re
from functools import cached_property

import pytest
from support import ROOT

from ocd.cli import parser
from ocd.config import default_config
from scripts import generate_reference


def read_page(name):
    return (ROOT / "docs/reference" / name).read_text("utf-8")


def list_keys(config, prefix=""):
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from list_keys(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def list_public_names(module_name):
    """Yields the names in `__all__` and their classes' public methods, as found at run time."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module_name}.{name}"
        if inspect.isclass(value):
            for member_name, member in vars(value).items():
                is_method = callable(member) or isinstance(member, property | cached_property)
                # `flax.struct.dataclass` adds `replace`, and a field's default may be a class.
                is_generated = member_name == "replace" or inspect.isclass(member)
                if is_method and not is_generated and not member_name.startswith("_"):
                    yield f"{module_name}.{name}.{member_name}"


def test_config_reference_lists_every_key():
    documented_keys = re.findall(r"^\| `([\w.]+)` \|", read_page("config.md"), re.MULTILINE)
    assert set(documented_keys) == set(list_keys(default_config().to_dict()))


@pytest.mark.parametrize("command", parser.SUMMARIES)
def test_cli_reference_lists_every_flag_of_command(command, capsys):
    with pytest.raises(SystemExit):
        parser.parse_arguments([command, "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    section = read_page("cli.md").partition(f"## ocd {command}\n")[2].partition("\n## ")[0]
    syntax_cells = " ".join(re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE))
    expected_flags = set(re.findall(r"--[\w-]+", usage))
    assert expected_flags
    assert set(re.findall(r"--[\w-]+", syntax_cells)) == expected_flags


@pytest.mark.parametrize("module_name", ["ocd", "ocd.config", "ocd.metrics", "ocd.pytorch"])
def test_api_reference_lists_every_public_name(module_name):
    headings = re.findall(r"^#+ `(.*)`$", read_page("api.md"), re.MULTILINE)
    assert not set(list_public_names(module_name)) - set(headings)


def test_reference_pages_match_generator_output():
    pages = generate_reference.render_pages()
    stale_pages = [name for name, markdown in pages.items() if read_page(name) != markdown]
    assert not stale_pages, "Run `make reference`, and commit the result."
