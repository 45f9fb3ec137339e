"""The `folder` dataset: a tree of images with optional masks, and a stable held-out fraction."""

import os
import unicodedata
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ocd.data.builder import IMAGE_FEATURES, INSTANCES, Builder
from ocd.data.dataset import Example
from ocd.data.image_hash import IMAGE_HASH, hash_image
from ocd.data.images import encode_png, find_images, read_image, read_mask_for_image
from ocd.data.sources.directory_names import (
    find_candidate_pairs,
    list_directories,
    reject_adjacent_masks,
)
from ocd.data.sources.mask_directory import find_masks
from ocd.data.transforms import renumber_labels
from ocd.errors import UserError
from ocd.storage import hash_json

MIN_SUBDIRECTORIES = 10
SKIPPED_SUFFIXES = (".hif", ".mpo")  # reading them would change the fingerprints of stored runs


def make_builder(
    split: str, root: Path, held_out: float, min_size: int, masks: Path | None = None
) -> Builder:
    """Reads `root` for `data.name=folder`. Stored runs depend on exactly this choice of files."""
    paths = [path for path in find_images(root) if path.suffix.lower() not in SKIPPED_SUFFIXES]
    if not paths:
        reject_misread_files(root, masks)
    pairs = {root: masks} if masks else _pair_exact_names(root, paths)
    return make_split_builder(split, root, held_out, min_size, remove_masks(paths, pairs), pairs)


def reject_misread_files(root: Path, masks: Path | None) -> None:
    """Raises UserError if `make_builder` would skip an image or read a mask as a photo."""
    paths = find_images(root)
    if skipped := [path for path in paths if path.suffix.lower() in SKIPPED_SUFFIXES]:
        raise UserError(
            f"data.name=folder would skip {len(skipped)} images, such as {skipped[0]}. Set "
            "data.name=auto or --dataset=auto to read them."
        )
    pairs = {root: masks} if masks else _pair_exact_names(root, paths)
    paths = remove_masks(paths, pairs)
    if candidates := find_candidate_pairs(root, paths):
        raise UserError(
            f"data.name=folder would read the masks in {candidates[0][1]} as photos. Set "
            "data.name=auto or --dataset=auto, or rename that directory if they are photos."
        )
    reject_adjacent_masks(paths)


def remove_masks(paths: list[Path], pairs: dict[Path, Path]) -> list[Path]:
    """Returns `paths` without masks. `pairs` maps each image directory to its mask directory."""
    mask_directories = set(pairs.values())
    return [path for path in paths if mask_directories.isdisjoint(path.parents)]


def make_split_builder(
    split: str,
    root: Path,
    held_out: float,
    min_size: int,
    paths: list[Path],
    pairs: dict[Path, Path],
) -> Builder:
    """Returns the builder of `split`, where val is the fraction `held_out` of `paths`."""
    if len(paths) < 2 and split != "all":
        raise UserError(f"{root} has one image. It needs at least two, as one is held out.")
    items = attach_masks(paths, pairs, allow_unmatched=False)
    if split != "all":
        in_val = choose_held_out([path.relative_to(root) for path in paths], held_out)
        items = [item for item, val in zip(items, in_val, strict=True) if val == (split == "val")]
    return make_item_builder(split, root, min_size, items, pairs)


def make_item_builder(
    split: str, root: Path, min_size: int, items: list[tuple[Path, ...]], pairs: dict[Path, Path]
) -> Builder:
    """Returns a builder that downscales images' short side to `min_size`, and not masks."""
    return Builder(
        "folder",
        split,
        IMAGE_FEATURES | INSTANCES if pairs else IMAGE_FEATURES,
        list_items=lambda: items,
        make_example=partial(
            _make_example, next(iter(pairs)) if len(pairs) == 1 else root, min_size
        ),
        settings={"side": min_size},
        root=root,
        files=[item[0] for item in items],
        optional_files=[mask for item in items for mask in item[1:]],
        shard_size=32,
        version=2,
    )


def _pair_exact_names(root: Path, paths: list[Path]) -> dict[Path, Path]:
    directories = set(list_directories(root, paths))
    pairs = ((path, path.parent / "masks") for path in sorted(directories) if path.name == "images")
    return {images: masks for images, masks in pairs if masks in directories}


def attach_masks(
    paths: list[Path], pairs: dict[Path, Path], allow_unmatched: bool
) -> list[tuple[Path, ...]]:
    """Returns each image with its mask, or alone if `pairs` is empty."""
    if not pairs:
        return [(path,) for path in paths]
    mask_by_image: dict[Path, Path] = {}
    for images, masks in pairs.items():
        image_paths = [path for path in paths if path.is_relative_to(images)]
        names = [path.relative_to(images).as_posix() for path in image_paths]
        mask_by_image |= zip(image_paths, find_masks(masks, names, allow_unmatched), strict=True)
    if others := [path for path in paths if path not in mask_by_image]:
        raise UserError(
            f"{len(others)} images, such as {others[0]}, lie outside {images}, so they have no "
            "mask. Move them, or give that directory alone."
        )
    return [(path, mask_by_image[path]) for path in paths]


def _make_example(root: Path, min_size: int, files: tuple[Path, ...]) -> Example:
    return make_downscaled_example(root, min_size, *files)


def choose_held_out(names: list[Path], fraction: float) -> list[bool]:
    """Chooses by a hash of the name, so that adding images seldom moves the others.

    Subdirectories are held out as units if there are enough and none has most of the images, since
    the frames of a video would otherwise be in both splits.
    """
    by_directory = is_split_by_directory(names)
    groups = [(name.parent if by_directory else name).as_posix() for name in names]
    # macOS and Linux spell accents differently.
    hash_values = [
        int(hash_json(unicodedata.normalize("NFC", group)), 16) / 16**16 for group in groups
    ]
    lowest, highest = min(hash_values), max(hash_values)  # these keep both splits non-empty
    return [value == lowest or (value < fraction and value != highest) for value in hash_values]


def is_split_by_directory(names: list[Path]) -> bool:
    sizes = Counter(name.parent for name in names)
    return len(sizes) >= MIN_SUBDIRECTORIES and max(sizes.values()) <= len(names) / 2


def make_downscaled_example(
    root: Path, min_size: int, path: Path, mask: Path | None = None
) -> Example:
    image = read_image(path)
    name = os.fsencode(path.relative_to(root).as_posix())
    example: Example = {"name": name, IMAGE_HASH: hash_image(image)}  # before it is downscaled
    if mask:
        example["instances"] = encode_png(
            renumber_labels(read_mask_for_image(image, mask)).astype(np.uint16)
        )
    return example | {"image": encode_png(np.asarray(downscale_image(image, min_size)))}


def downscale_image(image: Image.Image, min_size: int) -> Image.Image:
    """Limits the short side to `min_size`, so that training never decodes a huge photo."""
    if (factor := min_size / min(image.size)) >= 1:
        return image
    size = round(image.width * factor), round(image.height * factor)
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
