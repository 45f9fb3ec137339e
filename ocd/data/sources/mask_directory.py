"""Pairs images with masks of the same name in another directory."""

import re
import unicodedata
from collections import Counter
from pathlib import Path, PurePosixPath

from ocd.data.images import walk_images
from ocd.data.sources.image_index import get_relative_path
from ocd.errors import UserError

MASK_SUFFIX = re.compile(r"[-_](mask|seg|segmentation|label|gt)$", re.I)  # of a file's stem


def find_masks(directory: Path, names: list[str], allow_unmatched: bool) -> list[Path]:
    """Returns each mask: for `a/b.jpg`, `a/b.jpg.png` or `a/b.png`, else like `a/b_mask.png`."""
    mask_by_key = {
        _normalize_name(get_relative_path(path, directory).with_suffix("").as_posix()): path
        for path in walk_images(directory, ancestors=())
        if path.suffix.lower() == ".png"
    }
    keys = [
        name if name in mask_by_key else str(PurePosixPath(name).with_suffix(""))
        for name in map(_normalize_name, names)
    ]
    by_image_stem = {MASK_SUFFIX.sub("", key): key for key in mask_by_key}
    keys = [key if key in mask_by_key else by_image_stem.get(key, key) for key in keys]
    if missing := [key for key in keys if key not in mask_by_key]:
        nested = directory / "masks"
        hint = f" Did you mean {nested}?" if nested.is_dir() else ""
        raise UserError(
            f"{len(missing)} of the {len(names)} images have no mask, such as "
            f"{directory / missing[0]}.png. Every image needs one, as a PNG.{hint}"
        )
    if duplicates := [key for key, uses in Counter(keys).items() if uses > 1]:
        raise UserError(
            f"{mask_by_key[duplicates[0]]} could be the mask of several images. Name each mask "
            "after its image's whole name, as in a.jpg.png."
        )
    if not allow_unmatched and (unmatched := sorted(mask_by_key.keys() - set(keys))):
        raise UserError(
            f"{len(unmatched)} masks have no image, such as {mask_by_key[unmatched[0]]}."
        )
    return [mask_by_key[key] for key in keys]


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS and Linux spell accents differently
