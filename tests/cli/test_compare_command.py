"""`ocd compare`: its imports, and its page."""

import json
import re
import subprocess
import sys

import pytest
from logged_runs import write_logged_run
from support import edit_json, make_tiny_config, write_run

from ocd.checkpoints.loader import ModelLoader
from ocd.checkpoints.metadata import read_weights_fingerprint
from ocd.cli import main

COMPARE_WITHOUT_IMPORTS = """
import sys
from ocd.cli import main
assert main(["compare", "run", "--json"]) == 0
assert not {"jax", "lab"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def weighted_run(tmp_path_factory):
    run = write_run(make_tiny_config(), tmp_path_factory.mktemp("runs") / "<script>run")
    (run / "metrics.jsonl").write_text('{"step": 0, "loss": 1.0, "val/fg_ari": 3.0}\n')
    return run


def test_compare_imports_neither_jax_nor_the_code_of_a_run(tmp_path):
    write_logged_run(tmp_path / "run", 30, {"slots.name": "lab:Slots", "data.name": "lab:load"})
    (tmp_path / "lab.py").touch()
    command = [sys.executable, "-c", COMPARE_WITHOUT_IMPORTS]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["groups"][0]["runs"] == ["run"]


def test_read_weights_fingerprint_matches_the_loader(weighted_run):
    assert read_weights_fingerprint(weighted_run, 0) == ModelLoader(weighted_run).fingerprint


@pytest.mark.slow
def test_page_is_self_contained_and_escapes_run_names(weighted_run, tmp_path):
    assert main(["compare", str(weighted_run), f"--out={tmp_path}"]) == 0
    page = (tmp_path / "comparison.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;run" in page
    assert str(weighted_run.parent) not in page
    sources = re.findall(r'(?:src|href)="(.{5})', page)
    assert sources == ["data:"] * 12  # six images, and their overlays
    assert page.count("<polyline") == 2


def test_page_reports_an_untrusted_run(tmp_path, capsys):
    run = write_logged_run(tmp_path / "run")
    edit_json(run / "config.json", losses={"extra": {"name": "lab:loss"}})
    assert main(["compare", str(run), f"--out={tmp_path}"]) == 0
    assert "--trust_code" in capsys.readouterr().err
    assert "no masks of run." in (tmp_path / "comparison.html").read_text()


def test_page_of_another_step_needs_overwrite(tmp_path):
    arguments = ["compare", str(write_logged_run(tmp_path / "run")), f"--out={tmp_path}"]
    flags = [], [], ["--step=100"], ["--step=100", "--overwrite"]
    assert [main([*arguments, *extra]) for extra in flags] == [0, 0, 1, 0]
