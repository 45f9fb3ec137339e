"""How `data.name=auto` reads a tree of images: with its split directories and mask directories."""

import re
from collections import defaultdict
from pathlib import Path

from ocd.data.builder import Builder
from ocd.data.images import find_images
from ocd.data.sources import folder, splits
from ocd.data.sources.directory_names import (
    get_qualifier,
    list_directories,
    pair_directories,
    reject_adjacent_masks,
)
from ocd.errors import UserError

SPLIT_PATTERNS = splits.SPLIT_PATTERNS | {"train": re.compile(r"train(ing)?(_?(\d+|set))?")}


def list_subsets(root: Path) -> list[str]:
    """Returns the splits that have a directory under `root`."""
    return sorted(set(find_split_directories(root, find_images(root)).values()))


def make_builder(request: splits.SplitRequest, masks: Path | None) -> Builder:
    root, split = request.root, request.split
    paths = find_images(root)
    split_directories = find_split_directories(root, paths)
    pairs = {root: masks} if masks else pair_directories(root, paths)
    paths = folder.remove_masks(paths, pairs)
    reject_adjacent_masks(paths)
    if not split_directories or split == "all":
        return folder.make_split_builder(
            split, root, request.held_out, request.min_size, paths, pairs
        )
    subsets = group_by_split(root, paths, split_directories)
    subset, is_shared = splits.choose_subset(subsets, request)
    paths = splits.select_images(subsets[subset], request) if is_shared else subsets[subset]
    directories = {root, *list_directories(root, paths)}
    pairs = {images: pairs[images] for images in pairs if images in directories}
    items = folder.attach_masks(paths, pairs, allow_unmatched=True)  # ignores other splits' masks
    return folder.make_item_builder(split, root, request.min_size, items, pairs)


def find_split_directories(root: Path, paths: list[Path]) -> dict[Path, str]:
    """Maps directories to splits. A `train` or `test` with no sibling split is an ordinary name."""
    by_parent: dict[Path, dict[Path, str]] = defaultdict(dict)
    for directory in list_directories(root, paths):
        for split, pattern in SPLIT_PATTERNS.items():
            if pattern.fullmatch(get_qualifier(directory.name)):
                by_parent[directory.parent][directory] = split
    groups = (group for group in by_parent.values() if len(set(group.values())) > 1)
    return {directory: split for group in groups for directory, split in group.items()}


def group_by_split(
    root: Path, paths: list[Path], split_directories: dict[Path, str]
) -> dict[str, list[Path]]:
    subsets = defaultdict(list)
    for path in paths:
        outermost = next((d for d in reversed(path.parents) if d in split_directories), None)
        subsets[split_directories[outermost] if outermost else ""].append(path)
    if others := subsets.get(""):
        raise UserError(
            f"{root} has split directories, such as {next(iter(split_directories))}, but "
            f"{len(others)} images, such as {others[0]}, are in none of them. Move those images, "
            "or set data.name=folder to ignore the splits."
        )
    return subsets
