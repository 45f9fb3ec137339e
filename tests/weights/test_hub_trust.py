"""An export on the mock hub whose config names an import path."""

import json

import pytest
from support import ROOT
from test_hub import server, sleeps  # noqa: F401 (fixtures)

import ocd
from ocd import UserError


def test_untrusted_hub_export_imports_nothing(server, tmp_path, monkeypatch):  # noqa: F811
    marker = tmp_path / "imported"
    (tmp_path / "hub_lab.py").write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    export = ROOT / "tests/stored_runs/export_1"
    paths = filter(lambda path: path.is_file(), export.rglob("*"))
    files = {path.relative_to(export).as_posix(): path.read_bytes() for path in paths}
    description = json.loads(files["config.json"])
    description["config"]["slots"]["name"] = "hub_lab:SlotModule"
    server.upload_files("some/export", files | {"config.json": json.dumps(description).encode()})
    with pytest.raises(UserError, match="(?s)--trust_code.*slots.name.*hub_lab:SlotModule"):
        ocd.load("hf://some/export")
    assert not marker.exists()
