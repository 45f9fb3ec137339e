"""Runs the code of editing.md on a run of `demo`, and copies the images that the page shows."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

IMAGE_DIRECTORY = Path(__file__).parent


def render_images(run_directory: Path, output_directory: Path) -> None:
    page = IMAGE_DIRECTORY.with_suffix(".md").read_text()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as temporary:
        clone = Path(temporary)
        shutil.copytree(run_directory, clone / "runs/demo")
        shutil.copytree(IMAGE_DIRECTORY, clone / "docs/editing")
        for language, command in {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}.items():
            code = "".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))
            subprocess.run([*command, code], cwd=clone, env=environment, check=True)
        for name in re.findall(r"\(editing/out/(.+?)\)", page):
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(clone / "out" / name, output_directory / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, default=IMAGE_DIRECTORY / "out")
    args = parser.parse_args()
    render_images(args.run, args.out)
