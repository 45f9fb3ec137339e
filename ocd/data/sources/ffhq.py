"""The `ffhq` dataset: FFHQ's aligned faces, scaled down, with the CODiT paper's splits."""

from functools import partial
from pathlib import Path

from ocd.data.builder import IMAGE_FEATURES, Builder, require_files
from ocd.data.sources.folder import make_downscaled_example
from ocd.data.sources.numbered import select_downloaded_range

SPLITS = {"train": range(60_000), "val": range(65_000, 70_000)}
IMAGE_PATTERN = "[0-9]" * 5 + ".png"
LAYOUT = (
    "FFHQ has files like images1024x1024/65000/65001.png, or all of them in one directory. Images "
    "0 to 59999 are train, and 65000 to 69999 are val. See "
    "https://github.com/NVlabs/ffhq-dataset."
)


def has_faces(directory: Path) -> bool:
    return any(
        any(directory.glob(f"{prefix}{IMAGE_PATTERN}"))
        for prefix in ("", "[0-9]*/", "images1024x1024/*/", "images1024x1024/")
    )


def make_builder(split: str, directory: Path, size: int) -> Builder:
    root = directory / "images1024x1024" if (directory / "images1024x1024").is_dir() else directory
    flat, nested = list(root.glob(IMAGE_PATTERN)), list(root.glob(f"[0-9]*/{IMAGE_PATTERN}"))
    found_numbers = {int(path.stem) for path in flat + nested}
    paths = [
        root / (f"{number // 1000:02}000" if nested else "") / f"{number:05}.png"
        for number in select_downloaded_range(SPLITS[split], found_numbers, split, root, LAYOUT)
    ]
    return Builder(
        "ffhq",
        split,
        IMAGE_FEATURES,
        list_items=partial(list, paths),
        make_example=partial(make_downscaled_example, root, size),
        settings={"side": size},
        root=root,
        files=require_files([paths]),
        official_count=len(SPLITS[split]),
    )
