"""Recognizes image directories and their mask directories by name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ocd.data.sources.mask_directory import MASK_SUFFIX
from ocd.errors import UserError

IMAGE_DIRECTORY = re.compile(
    r"(jpe?g|png)?[-_ ]?(images?|imgs?|photos?|pictures?|frames?|rgb)", re.I
)
MASK_DIRECTORY = re.compile(
    r"((instance|object|seg|segmentation|gt)[-_ ]?)?masks?|labels?|annotations?|segs?|gts?"
    r"|segments|segmentations?([-_ ]?(object|class))?|ground[-_ ]?truths?",
    re.I,
)
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")  # in snake case or camel case
JPEG_SUFFIXES = (".jpg", ".jpeg")


def list_directories(root: Path, paths: Sequence[Path]) -> list[Path]:
    """Returns the directories under `root` that contain any of `paths`, at any depth."""
    parents = {path.parent for path in paths}
    relative = {
        ancestor for parent in parents for ancestor in (parent / "_").relative_to(root).parents
    }
    return sorted({root / ancestor for ancestor in relative} - {root})


def get_qualifier(name: str) -> str:
    """Returns `name` without its words for images or masks: `train` for `train_images`."""
    patterns = IMAGE_DIRECTORY, MASK_DIRECTORY
    words = (word for word in WORD.findall(name) if not any(p.fullmatch(word) for p in patterns))
    return "_".join(words).lower()


def find_candidate_pairs(root: Path, paths: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Returns each image directory with each sibling directory that may hold its masks."""
    children = defaultdict(list)
    for directory in list_directories(root, paths):
        children[directory.parent].append(directory)
    contents = defaultdict(list)
    parents = {p for p, group in children.items() if any(map(_has_mask_name, group))}
    for path in paths if parents else ():
        for directory in path.parents:
            if directory.parent in parents:
                contents[directory].append(path)
    pairs = []
    for masks in filter(_has_mask_name, sorted(contents)):
        siblings = [d for d in children[masks.parent] if not _has_mask_name(d)]
        matches = [d for d in siblings if _is_pair(d, masks, contents)]
        qualified = [d for d in matches if get_qualifier(d.name) == get_qualifier(masks.name)]
        pairs += [(images, masks) for images in qualified or matches]
    return pairs


def pair_directories(root: Path, paths: Sequence[Path]) -> dict[Path, Path]:
    """Maps each image directory to its mask directory. Raises UserError if that is ambiguous."""
    pairs = find_candidate_pairs(root, paths)
    masks_by_images, images_by_masks = defaultdict(list), defaultdict(list)
    for images, masks in pairs:
        masks_by_images[images].append(masks.name)
        images_by_masks[masks].append(images.name)
    for kind, groups in (("mask", masks_by_images), ("image", images_by_masks)):
        for directory, names in groups.items():
            if len(names) > 1:
                raise UserError(
                    f"{directory} has several {kind} directories: {', '.join(names)}. Give one "
                    "image directory as data.dir or --data, and its masks as data.masks or --masks."
                )
    return dict(pairs)


def reject_adjacent_masks(paths: Sequence[Path]) -> None:
    """Raises UserError if `paths` has both `a.jpg` and `a_mask.png` in one directory."""
    stems = {(path.parent, path.stem) for path in paths}
    for path in paths:
        stem = MASK_SUFFIX.sub("", path.stem)
        if stem != path.stem and path.suffix.lower() == ".png" and (path.parent, stem) in stems:
            raise UserError(
                f"{path} is a mask in its image's directory, so it would be read as a photo. Move "
                "the masks to a directory of their own, and give that as data.masks or --masks."
            )


def _has_mask_name(directory: Path) -> bool:
    return any(map(MASK_DIRECTORY.fullmatch, [directory.name, *WORD.findall(directory.name)]))


def _is_pair(images: Path, masks: Path, contents: dict[Path, list[Path]]) -> bool:
    """The usual names suffice. Others, such as `PedMasks`, also need a matching file name."""
    if IMAGE_DIRECTORY.fullmatch(images.name) and MASK_DIRECTORY.fullmatch(masks.name):
        return True
    accepts_jpeg = any(map(IMAGE_DIRECTORY.fullmatch, WORD.findall(images.name)))
    mask_stems = {
        MASK_SUFFIX.sub("", path.stem)
        for path in contents[masks]
        if accepts_jpeg or path.suffix.lower() not in JPEG_SUFFIXES  # else photos of face masks
    }
    return any(path.stem in mask_stems or path.name in mask_stems for path in contents[images])
