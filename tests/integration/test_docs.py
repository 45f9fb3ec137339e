"""The manual's links, commands and Python."""

import json
import re
import shlex
import shutil

import pytest
from layouts import WRITERS, save_image
from PIL import Image
from support import ROOT, make_image, reduce_preset, write_photos, write_run
from video_files import make_frames, write_video

import ocd
from ocd.checkpoints import loader
from ocd.cli import dispatch, parser
from ocd.config import loading
from ocd.evaluation import probes

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "third_party/README.md")]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


def read_code(page, language):
    """Returns the page's code blocks in `language`, concatenated."""
    text = page.read_text().replace("\\\n", "")
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def parse_commands(text):
    """Returns the arguments of each `ocd` command in `text` that has no placeholder."""
    lines = re.findall(r"^(?:ocd|python -m ocd\.main) .*", text, re.MULTILINE)
    lines = [line.replace("python -m ocd.main", "ocd train") for line in lines]
    commands = [shlex.split(line, comments=True)[1:] for line in lines]
    return [
        arguments for arguments in commands if not re.search(r"[A-Z]{3}|[\[$]", " ".join(arguments))
    ]


def list_commands(page):
    """Returns the commands in the page's shell blocks, and then those in its inline code."""
    inline_code = re.findall(r"`(ocd (?:train --|evaluate \w)[^`]+)`", page.read_text())
    return parse_commands(read_code(page, "sh")) + parse_commands("\n".join(inline_code))


@parametrize_pages
def test_page_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor


@parametrize_pages
def test_page_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for arguments in list_commands(page):
        args = parser.parse_arguments(arguments)
        if args.command in ("train", "prepare"):
            ocd.preset(args.config, dict(args.overrides))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if list_commands(page) or read_code(page, "python")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_page_commands_and_python_run(page, shared, tiny_base, tiny_dinov2, tmp_path, monkeypatch):
    """Uses reduced presets and synthetic data. A run that is not trained has random weights."""
    monkeypatch.chdir(tmp_path)
    for directory in ("docs/editing", "examples"):
        shutil.copytree(ROOT / directory, directory)
    monkeypatch.syspath_prepend(ROOT / "examples")
    for name, write_dataset in WRITERS.items():
        write_dataset(tmp_path / name)
    write_photos(tmp_path / "my_photos", 6)
    for name in ("photo.jpg", "next_frame.jpg", "my_photos/street.jpg"):
        make_image(0, 160, 120).save(name)
    write_video(tmp_path / "clip.mp4", make_frames(3))
    detection = {"image_id": 8, "score": 1, "bbox": [0, 0, 9, 9]}
    (tmp_path / "results.json").write_text(json.dumps([detection]))
    for index in range(8, 13):
        save_image(Image.new("L", (60, 40)), tmp_path / f"their_masks/{index}.png")

    def load_preset(spec, load=loading.load_preset):
        name, config = load(spec)
        if name == "finetune":
            config.steps = 2
            return name, config
        return name, reduce_preset(config, tiny_base, tiny_dinov2)

    def open_model_files(name, open_files=loader.ModelFiles):
        if (run := re.fullmatch(r"runs/(\w+)", str(name))) and not (tmp_path / name).exists():
            config = ocd.preset(run[1])
            config.data.dir = config.data.name if config.data.name in WRITERS else ""
            write_run(config, tmp_path / name)
        return open_files(shared / "reference/coda/checkpoint" if "hf://" in str(name) else name)

    monkeypatch.setattr(loading, "load_preset", load_preset)
    monkeypatch.setattr(loader, "ModelFiles", open_model_files)
    monkeypatch.setattr(probes, "STEPS", 40)
    monkeypatch.setattr("ocd.evaluation.image_quality.task.SAMPLE_COUNT", 8)
    for arguments in list_commands(page):
        fast_flags = []
        if arguments[0] == "evaluate":
            fast_flags = ["--seeds=1", "--networks=dinov2", f"--dinov2={tiny_dinov2}", "--steps=2"]
        assert dispatch.main(arguments + fast_flags) == 0, arguments
    exec(read_code(page, "python"), {})
