"""The `clevrtex` dataset: CLEVRTex's `full` variant, as unpacked, with the CODiT paper's splits."""

import json
import re
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from ocd.data.builder import (
    IMAGE_FEATURES,
    MASK_FEATURES,
    Builder,
    make_per_object_feature,
    require_files,
)
from ocd.data.dataset import Example
from ocd.data.image_hash import IMAGE_HASH, hash_image
from ocd.data.images import encode_png, read_image, read_mask_for_image, walk_images
from ocd.data.sources.numbered import select_downloaded_range
from ocd.errors import UserError

SPLITS = {"train": range(48_000), "val": range(49_000, 50_000)}
SHAPES = ("cube", "sphere", "cylinder", "monkey")
LABELS = MASK_FEATURES | {
    "materials": make_per_object_feature(dtype=np.int64),
    "rotations": make_per_object_feature(2),
}
PROPERTIES = {"material": "materials", "shape": "categories", "rotation": "rotations"}
FILE_SUFFIXES = (".png", "_flat.png", ".json")
SCENE_FILE = re.compile(r"CLEVRTEX_full_(\d{6})")
RENDER_PASS = re.compile(r"CLEVRTEX_[a-z]+_\d{6}_")
LAYOUT = (
    "CLEVRTex has files like clevrtex_full/49/CLEVRTEX_full_049000.png, each with a _flat.png and "
    "a .json. Images 0 to 47999 are train, and 49000 to 49999 are val. The other variants are not "
    "read. Unpack every part from https://www.robots.ox.ac.uk/~vgg/research/clevrtex into one "
    "directory."
)


def is_clevrtex(root: Path) -> bool:
    """Returns whether `root` has a mask or another render pass of any variant, at any depth."""
    return any(RENDER_PASS.match(path.name) for path in walk_images(root, ancestors=()))


def make_builder(split: str, directory: Path) -> Builder:
    root = directory / "clevrtex_full" if (directory / "clevrtex_full").is_dir() else directory
    # Any of a scene's files counts, so that a mask whose image is missing is noticed.
    found_numbers = {
        int(match[1]) for p in root.glob("[0-9]*/*") if (match := SCENE_FILE.match(p.name))
    }
    items = [
        [root / f"{number // 1000}/CLEVRTEX_full_{number:06}{suffix}" for suffix in FILE_SUFFIXES]
        for number in select_downloaded_range(SPLITS[split], found_numbers, split, root, LAYOUT)
    ]
    return Builder(
        "clevrtex",
        split,
        IMAGE_FEATURES | LABELS,
        list_items=partial(list, items),
        make_example=_make_example,
        root=root,
        files=require_files(items),
        official_count=len(SPLITS[split]),
        properties=PROPERTIES,
        version=2,
    )


def _make_example(files: list[Path]) -> Example:
    path, mask, scene = files
    image = read_image(path)
    instances = read_mask_for_image(image, mask)
    try:
        by_index = {entry["index"]: entry for entry in json.loads(scene.read_bytes())["objects"]}
        objects = [by_index[index + 1] for index in range(len(by_index))]
        categories = [SHAPES.index(entry["shape"]) for entry in objects]
        materials = [zlib.crc32(entry["material"].encode()) for entry in objects]  # as class ids
        # It runs up to 360, but the dataset's generator gives it to Blender as radians.
        angles = np.array([entry["rotation"] for entry in objects], np.float64)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{scene} does not give each object an index from 1 up, a material, a rotation and a "
            f"shape among {', '.join(SHAPES)} ({error!r})."
        ) from error
    if instances.max() > len(categories):
        raise UserError(f"{mask} has more objects than {scene.name} lists.")
    return {
        "name": path.name,
        "image": path.read_bytes(),
        IMAGE_HASH: hash_image(image),
        "instances": encode_png(instances.astype(np.uint16)),
        "categories": np.array(categories, np.int32),
        "materials": np.array(materials, np.int64),
        "rotations": np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32),
    }
