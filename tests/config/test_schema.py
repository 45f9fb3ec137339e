import re

from ocd.config import default_config, schema
from ocd.config.defaults import flatten_config
from ocd.config.schema import SCHEMA


def test_schema_declares_each_key_once():
    groups = [keys for name, keys in vars(schema).items() if name.endswith("_KEYS")]
    declared = sorted(key.name for keys in groups for key in keys)
    assert declared == sorted(name for name, _ in flatten_config(default_config()))


def test_schema_describes_each_key_in_one_sentence():
    for key in SCHEMA.values():
        assert re.fullmatch(r"[A-Z].*\.", key.description), key.name
        assert ". " not in key.description, key.name


def test_schema_descriptions_refer_to_existing_keys():
    for key in SCHEMA.values():
        for name in re.findall(r"`(\w+\.[\w.]+)[`=]", key.description):
            assert name in SCHEMA, key.name
