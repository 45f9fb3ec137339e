"""A directory of images with one COCO-format file beside or apart from it, as `ocd detect` writes.

The images are split as the plain directory is, and give the same training set. So adding the file
changes neither the images that a run trains on, nor its fingerprint.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ocd.data.builder import Builder
from ocd.data.file_stats import is_file
from ocd.data.images import ANNOTATIONS_NAME, VIDEO_SUFFIXES, find_images, walk_images
from ocd.data.sources import clevrtex, coco, folder, splits
from ocd.data.sources.coco_file import get_summary
from ocd.data.sources.directory_layout import find_split_directories, group_by_split
from ocd.data.sources.directory_names import find_candidate_pairs, reject_adjacent_masks
from ocd.errors import UserError

NAME = "detections"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Detections:
    annotations: Path
    root: Path  # the directory that is split
    image_directory: Path  # which each `file_name` is relative to
    paths: list[Path]  # in the order of the file's `images`

    def list_subsets(self) -> list[str]:
        return sorted(set(find_split_directories(self.root, self.paths).values())) or ["default"]


def find_detections(root: Path) -> Detections | None:
    """Returns the output of `ocd detect` in `root`, or None.

    If `root` has images, the file must list exactly those, and it must have no masks or videos.
    """
    summary, annotations = None, root / ANNOTATIONS_NAME
    with suppress(UserError):  # another program's file of that name
        summary = get_summary(annotations) if is_file(annotations) else None
    if not summary or not summary.image_directory:
        return None
    directory = root / summary.image_directory
    if ".." in directory.parts[len(root.parts) :]:
        directory = directory.resolve()
    paths = [directory / name for name in summary.file_names]
    if _find_video(root):  # the plain directory trains on it
        return None
    if not (own_paths := list(walk_images(root, ancestors=()))):
        return Detections(annotations, directory, directory, paths)
    if find_candidate_pairs(root, own_paths) or clevrtex.is_clevrtex(root):
        return None
    if set(own_paths) != set(paths):
        _warn_about_ignored_file(annotations)
        return None
    return Detections(annotations, root, directory, paths)


def make_builder(found: Detections, request: splits.SplitRequest) -> Builder:
    if missing := [path for path in found.paths if not is_file(path)]:
        raise UserError(
            f"{len(missing)} of the {len(found.paths)} images that {found.annotations} lists are "
            f"missing, such as {missing[0]}. If they have moved, give their directory as data.dir "
            "or --data, and that file as data.masks or --masks."
        )
    return _make_split_builder(found, sorted(found.paths), replace(request, root=found.root))


def make_annotated_builder(annotations: Path, request: splits.SplitRequest) -> Builder:
    """Returns the builder of the images in `request.root`, with `annotations` as `data.masks`."""
    root, files = request.root, find_images(request.root)
    paths = coco.list_images(annotations, root, files)
    if video := _find_video(root):
        log.warning("Warning: skipping videos, such as %s: %s is for images.", video, annotations)
    return _make_split_builder(Detections(annotations, root, root, paths), files, request)


def _make_split_builder(
    found: Detections, files: list[Path], request: splits.SplitRequest
) -> Builder:
    reject_adjacent_masks(files)
    selected = _select_split(files, request)
    if request.split == "train":
        builder = splits.make_training_builder(selected, request)
        assert isinstance(builder, splits.UnscorableBuilder)
        mask_error = f"The train split of {found.root} is read without masks. Set --split=all."
        return replace(builder, mask_error=mask_error)
    if unlisted := set(selected) - set(found.paths):
        summary = (
            f"{found.annotations} does not list {len(unlisted)} of the {len(selected)} images of "
            f"the {request.split} split, such as {min(unlisted)}."
        )
        if len(unlisted) == len(selected):
            raise UserError(f"{summary} Annotate them, or set --split=all.")
        log.warning("Warning: %s They are not scored.", summary)
    return coco.make_builder(
        NAME,
        request.split,
        found.root,
        found.annotations,
        found.image_directory,
        found.paths,
        selected,
    )


def _select_split(paths: list[Path], request: splits.SplitRequest) -> list[Path]:
    root, split = request.root, request.split
    if split == "all" or not (directories := find_split_directories(root, paths)):
        return list(folder.make_split_builder(split, root, request.held_out, 0, paths, {}).files)
    subsets = group_by_split(root, paths, directories)
    name, is_shared = splits.choose_subset(subsets, request)
    return splits.select_images(subsets[name], request) if is_shared else subsets[name]


def _find_video(root: Path) -> Path | None:
    return next(walk_images(root, (), VIDEO_SUFFIXES), None)


@cache  # one command resolves its dataset several times
def _warn_about_ignored_file(annotations: Path) -> None:
    log.warning(
        "Warning: %s is ignored, because it does not list exactly the images of its directory. "
        "Run `ocd detect` again, or give it as data.masks or --masks.",
        annotations,
    )
