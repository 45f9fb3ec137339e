"""The `octscenes` dataset: set B of OCTScenes at one resolution, with the CODiT paper's splits."""

from functools import partial
from pathlib import Path

import numpy as np

from ocd.data.builder import IMAGE_FEATURES, INSTANCES, Builder, require_files
from ocd.data.dataset import Example
from ocd.data.images import encode_png, read_image, read_mask_for_image
from ocd.data.sources.numbered import select_downloaded_range

SCENES = {"train": range(4900), "val": range(4900, 5000)}
# The paper tests on the first 3 frames of 10 sub-scenes. We take a sub-scene to be 6 in a row.
FRAMES = {"train": range(60), "val": [frame for frame in range(60) if frame % 6 < 3]}
MASKS = "segments/4900-4999"
LAYOUT = (
    "Give the directory of one of OCTScenes' resolutions, such as 256x256, with frames like "
    f"image/4900_00.png and masks like {MASKS}/4900_00.png. Scenes 0 to 4899 are train, and 4900 "
    "to 4999 are val. See https://huggingface.co/datasets/Yinxuan/OCTScenes."
)


def is_octscenes(root: Path) -> bool:
    return (root / MASKS).is_dir() or any(root.glob(f"*/{MASKS}"))


def make_builder(split: str, root: Path) -> Builder:
    """Returns the builder, with masks for val only. Ignores the identically named depth maps."""
    directories = [root / "image", root / MASKS] if split == "val" else [root / "image"]
    official = [f"{scene:04}_{frame:02}.png" for scene in SCENES[split] for frame in FRAMES[split]]
    found = {path.name for directory in directories for path in directory.glob("*.png")}
    names = select_downloaded_range(official, found, split, root, LAYOUT)
    items = [[directory / name for directory in directories] for name in names]
    return Builder(
        "octscenes",
        split,
        IMAGE_FEATURES | INSTANCES if split == "val" else IMAGE_FEATURES,
        list_items=partial(list, items),
        make_example=_make_example,
        root=root,
        files=require_files(items),
        official_count=len(official),
        version=2 if split == "val" else 1,
    )


def _make_example(files: list[Path]) -> Example:
    path, *masks = files
    image = read_image(path)
    example: Example = {"name": path.name, "image": path.read_bytes()}
    if masks:
        example["instances"] = encode_png(read_mask_for_image(image, masks[0]).astype(np.uint16))
    return example
