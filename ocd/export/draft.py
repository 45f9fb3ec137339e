"""Builds an export in a draft directory, and then publishes it through the output layer."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ocd.config.validation import require_condition
from ocd.inference import concepts
from ocd.outputs.directory import OutputDirectory, check_output_directory
from ocd.weights import model_files as names
from ocd.weights import vit_names

DRAFT_NAME = ".ocd-draft"
LOCK_NAME = ".ocd-lock"
MODEL_CARD = "README.md"
ENCODER_CONFIG = "encoder/config.json"
MERGED_UNET = "merged_unet/diffusion_pytorch_model.safetensors"
MERGED_UNET_CONFIG = "merged_unet/config.json"
# Every file that an export can have, in the order of publication. Either of the last two makes a
# directory loadable, so an interrupted export is never loaded with missing weights.
EXPORT_FILES = (
    names.ENCODER,
    names.OTHER_WEIGHTS,
    names.UNET,
    names.UNET_CONFIG,
    ENCODER_CONFIG,
    MERGED_UNET,
    MERGED_UNET_CONFIG,
    *(f"{names.BACKBONE}/{file.name}" for file in vit_names.FILES),
    concepts.FILE,
    MODEL_CARD,
    names.CONFIG,
    names.AUTHORS_CONFIG,
)


def check_export_directory(directory: Path) -> None:
    """Refuses a file, and a run directory, whose config.json an export would replace."""
    check_output_directory(directory)
    require_condition(
        not ((directory / "checkpoints").is_dir() and (directory / names.CONFIG).exists()),
        f"--out={directory} is a run directory. Give another --out, such as {directory}/export.",
    )


@contextmanager
def stage_export(
    directory: Path, source: str, overwrite: bool, input_directories: Iterable[str]
) -> Iterator[Path]:
    """Yields an empty directory whose files are moved to `directory` on success.

    Without `overwrite`, `directory` may hold only unmodified files of an export of `source`. With
    it, the files of another export are removed, so that two models are never mixed. Concurrent
    exports to one directory run in turn.
    """
    inputs = [Path(root, name).expanduser() for root in input_directories for name in EXPORT_FILES]
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / LOCK_NAME):
        outputs = OutputDirectory(directory, "export", overwrite, inputs)
        existing_names = [] if overwrite else _list_unhidden_files(directory)
        outputs.reserve_names(dict.fromkeys([*EXPORT_FILES, *existing_names], source))
        draft = directory / DRAFT_NAME
        shutil.rmtree(draft, ignore_errors=True)  # left by an export that was killed
        draft.mkdir()
        try:
            yield draft
            for name in reversed(EXPORT_FILES) if overwrite else ():
                if not outputs.is_current(name):
                    (directory / name).unlink(missing_ok=True)
            for name in EXPORT_FILES:
                if (draft / name).exists():
                    with outputs.stage_file(name) as temporary_path:
                        shutil.move(draft / name, temporary_path)
        finally:
            shutil.rmtree(draft)


def _list_unhidden_files(directory: Path) -> list[str]:
    """Returns relative names. A link to a directory is listed, and is not followed."""
    files = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    paths = (path.relative_to(directory) for path in files)
    return sorted(p.as_posix() for p in paths if not any(part[0] == "." for part in p.parts))
