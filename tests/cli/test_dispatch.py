import subprocess
import sys

from ocd.cli.parser import SUMMARIES

RUN_WITHOUT_JAX = """
import importlib, sys
from ocd.cli import main
from ocd.cli.parser import SUMMARIES

for command in SUMMARIES:
    assert callable(importlib.import_module(f"ocd.cli.{command}").run_command), command
for line in sys.argv[1:]:
    try:
        status = main(line.split())
    except SystemExit as error:
        status = error.code
    assert status == (0 if line.endswith(("--help", "--version")) else 1), line
    assert "jax" not in sys.modules, line
"""


def test_help_and_invalid_arguments_do_not_import_jax(tmp_path):
    lines = [
        "--version",
        *(f"{command} --help" for command in SUMMARIES),
        "train --config=missing",
        "prepare --config=demo --config.steps=many",
        "evaluate model --seeds=0",
        "score missing",
        "segment model missing.jpg --out=out",
        "encode model missing.jpg --out=out",
        "generate model --mode=slots --out=out",
        "generate model missing.jpg --out=out",
        "edit model missing.jpg --remove=1 --out=out.png",
        "detect model missing.jpg --out=out",
        "search missing missing.jpg --at=1,1",
        "track model missing.mp4 --out=out",
    ]
    command = [sys.executable, "-c", RUN_WITHOUT_JAX, *lines]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_segment_imports_no_library_that_only_training_needs(feature_run, photos, tmp_path):
    code = "import sys; from ocd.cli import main; assert not main(); print(*sys.modules)"
    arguments = ["segment", feature_run, min(photos.iterdir()), f"--out={tmp_path}"]
    modules = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).split()
    assert "flax" in modules and not {"scipy.special", "optax", "pyarrow", "av"} & set(modules)
