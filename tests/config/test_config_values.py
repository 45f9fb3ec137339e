import math
from pathlib import Path

import pytest

import ocd
from ocd import UserError
from ocd.config import default_config
from ocd.config.defaults import flatten_config
from ocd.config.loading import apply_override
from ocd.config.validation import check_config, check_range

DEFAULTS = dict(flatten_config(default_config()))
INVALID_VALUES = {
    bool: [None, "yes", 2],
    int: [None, True, 1.5, math.inf, math.nan, "many", [1], 10**30],
    float: [None, True, math.nan, -math.inf, 1e300, "fast", [1.0]],
    tuple: [None, (), (1.5,), (3, "a"), (True,), ((3,),), [0], (10**9,)],
    str: [None, True, ["a"], {"a": 1}, b"a"],
    dict: [None, "text", [1], {1: 2}, {"a": math.nan}, {"a": {1, 2}}],
}


def list_invalid_settings():
    for key, default in DEFAULTS.items():
        values = INVALID_VALUES[type(default)]
        yield from ((key, value) for value in values if (key, value) != ("remat", None))
        if isinstance(default, float) and key not in ("cache_limit_gb", "optimizer.clip"):
            yield key, math.inf


def test_check_config_names_an_invalid_value_of_every_key():
    for key, value in list_invalid_settings():
        config = section = default_config().unlock()
        *parents, name = key.split(".")
        for parent in parents:
            section = section[parent]
        del section[name]  # or ConfigDict would check and convert the value
        section[name] = value
        with pytest.raises(UserError, match=key):
            check_config(config)


def test_preset_with_an_invalid_value_of_any_key_is_rejected():
    for key, value in list_invalid_settings():
        if value is not None or DEFAULTS[key] != "":
            with pytest.raises(UserError, match=key):
                check_config(ocd.preset("demo", {key: value}))


@pytest.mark.parametrize(
    "key, text",
    [
        ("backbone.kernels", "1.5"),
        ("backbone.kernels", "'a',"),
        ("optimizer.learning_rate.slots", "inf"),
        ("optimizer.learning_rate.slots", "nan"),
    ],
)
def test_override_rejects_an_invalid_flag(key, text):
    with pytest.raises(UserError, match=key):
        apply_override(default_config(), key, text)


def test_infinity_disables_a_limit():
    config = ocd.preset("demo", {"cache_limit_gb": math.inf, "optimizer.clip": "inf"})
    check_config(config)
    assert config.cache_limit_gb == config.optimizer.clip == math.inf


def test_preset_clears_an_optional_path_given_none():
    assert ocd.preset("demo", {"data.masks": None}).data.masks == ""


def test_preset_converts_python_values():
    config = ocd.preset(
        "demo", {"data.dir": Path("a/b"), "backbone.kernels": [5, 1], "remat": True}
    )
    assert (config.data.dir, config.backbone.kernels, config.remat) == ("a/b", (5, 1), True)


def test_preset_accepts_a_path(tmp_path):
    path = tmp_path / "12:30.py"
    path.write_text(
        "from ocd.config import default_config\n"
        "def get_config(steps='7'):\n"
        "    config = default_config()\n"
        "    config.steps = int(steps)\n"
        "    return config\n"
    )
    assert (ocd.preset(path).steps, ocd.preset(f"{path}:9").steps) == (7, 9)


@pytest.mark.parametrize("arguments", [(None,), ("demo", ["steps=1"]), ("demo", {1: 2})])
def test_preset_rejects_arguments_of_the_wrong_type(arguments):
    with pytest.raises(UserError):
        ocd.preset(*arguments)


def test_check_range_rejects_a_string():
    with pytest.raises(UserError, match="guidance is '2'"):
        check_range("guidance", "2", 0, 100)
