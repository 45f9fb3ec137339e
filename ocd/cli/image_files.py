"""Runs a model over image files, in memory that does not grow with their number."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from ocd.data.images import read_image
from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.errors import UnreadableFileError, UserError
from ocd.inference.file_encoding import encode_files, skip_errors
from ocd.model import Model
from ocd.outputs.directory import OutputDirectory
from ocd.runtime import distributed
from ocd.scene import Scene

# Takes an image's path and its scene. It runs in a worker thread, and may read the image again:
# keeping every image of a batch at its full size would take far more memory.
SceneCallback = Callable[[Path, Scene], Any]
# Takes this host's paths, and a list to which it appends the errors of unreadable images.
PathProcessor = Callable[[Sequence[Path], list[str]], Iterator[Any]]

log = logging.getLogger(__name__)


def encode_image_files(
    model: Model,
    names: dict[Path, str],
    callback: SceneCallback,
    outputs: OutputDirectory | None = None,
    templates: Sequence[str] = (),
    **options: Any,
) -> AbstractContextManager[Iterator[Any]]:
    """Reserves each image's outputs, and yields the results of `callback(path, scene)`.

    The results are not in input order. `options` are those of `Model.encode`.
    """
    masking = model.resolve_masking(**options)  # raises before any file is written

    def process_scene(pair: tuple[Path, Scene]) -> Any:
        try:
            return callback(*pair)
        except UnreadableFileError as error:  # the file has changed since it was encoded
            return error

    def process_paths(paths: Sequence[Path], errors: list[str]) -> Iterator[Any]:
        pairs = encode_files(model.scene_encoder, paths, masking, options.get("seed", 0), errors)
        return skip_errors(map_with_prefetch(process_scene, pairs, THREAD_COUNT), errors)

    return _run_processor(names, process_paths, outputs, templates)


def process_image_files(
    names: dict[Path, str],
    callback: Callable[[Path, Image.Image], Any],
    outputs: OutputDirectory | None = None,
    templates: Sequence[str] = (),
) -> AbstractContextManager[Iterator[Any]]:
    """Reserves each image's outputs, and yields the results of `callback`, in order.

    `callback` runs in a worker thread. `templates` are the names of one image's outputs, such as
    "masks/{}.png". With `outputs`, hosts divide the images. An unreadable image does not stop the
    others, and all of them are named at the end.
    """

    def process_file(path: Path) -> Any:
        try:
            image = read_image(path)
        except UserError as error:
            return error
        return callback(path, image)

    def process_paths(paths: Sequence[Path], errors: list[str]) -> Iterator[Any]:
        return skip_errors(map_with_prefetch(process_file, paths, THREAD_COUNT), errors)

    return _run_processor(names, process_paths, outputs, templates)


@contextmanager
def _run_processor(
    names: dict[Path, str],
    process_paths: PathProcessor,
    outputs: OutputDirectory | None,
    templates: Sequence[str],
) -> Iterator[Iterator[Any]]:
    errors: list[str] = []
    paths = distributed.get_process_slice(list(names)) if outputs else list(names)
    subdirectories = sorted({template.partition("/")[0] for template in templates})
    if outputs:
        sources = {template.format(names[path]): path for path in paths for template in templates}
        outputs.reserve_names(sources, subdirectories)
    yield iter(tqdm(process_paths(paths, errors), total=len(paths), unit="image", disable=None))
    if outputs:
        location = " and ".join(str(outputs.path / name) for name in subdirectories)
        log.info("Wrote %d of %d images to %s", len(paths) - len(errors), len(paths), location)
    if errors:
        raise UserError("\n  ".join([f"{len(errors)} image(s) could not be read:", *errors]))
