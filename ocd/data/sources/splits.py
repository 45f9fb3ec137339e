"""Maps the subsets of an exported dataset to the splits train, val, test and all.

A subset is a list of images under the name that the tool or the user gave it. An export without a
validation subset holds out a stable fraction of one subset, as the `folder` dataset does.
"""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ocd.data.builder import IMAGE_FEATURES, Builder
from ocd.data.dataset import Example
from ocd.data.file_stats import is_file
from ocd.data.image_hash import IMAGE_HASH, hash_image
from ocd.data.images import read_image
from ocd.data.sources import folder
from ocd.data.sources.image_index import get_relative_path
from ocd.errors import UserError

SPLIT_PATTERNS = {
    "val": re.compile(r"(val|valid|validation|dev)([-_ ]?(\d+|set))?", re.I),
    "test": re.compile(r"(test|testing)([-_ ]?(\d+|set|dev))?", re.I),
}
ROBOFLOW_HASH = re.compile(r"\.rf\.[0-9a-zA-Z]+(?=\.\w+$)")  # differs between augmented copies

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitRequest:
    split: str
    root: Path  # data.dir
    held_out: float  # data.held_out
    min_size: int  # the short side to which training images may be downscaled


@dataclass(frozen=True)
class UnscorableBuilder(Builder):
    """The images of a split whose annotations give no masks. It can be trained on."""

    mask_error: str = ""  # the message of an attempt to score it


def get_split(subset: str) -> str:
    """Returns the split that a subset's name stands for. `default` and other names are train."""
    return next((s for s, pattern in SPLIT_PATTERNS.items() if pattern.fullmatch(subset)), "train")


def get_scored_split(subsets: Collection[str]) -> str:
    """Returns the split to score by default."""
    splits = set(map(get_split, subsets))
    return "all" if len(splits) == 1 else "val" if "val" in splits else "test"


def choose_subset(subsets: Collection[str], request: SplitRequest) -> tuple[str, bool]:
    """Returns the subset that holds `request.split`, and whether train and val share it."""
    split, available = request.split, set(map(get_split, subsets))
    if len(available) == 1 and split in ("train", "val", "all"):
        matches, is_shared = list(subsets), split != "all"
    else:
        is_shared = split in ("train", "val") and "val" not in available
        matches = [s for s in subsets if get_split(s) == ("train" if is_shared else split)]
    if not matches:
        raise UserError(
            f"{request.root} has no split '{split}'. Its subsets are: {', '.join(subsets)}. Set "
            f"--split={get_scored_split(subsets)} to score, or add a train subset to train."
        )
    if len(matches) > 1:
        raise UserError(
            f"{request.root} has several subsets for the split '{split}': {', '.join(matches)}. "
            "Merge them, or name them train, val and test."
        )
    return matches[0], is_shared


def select_images(
    paths: Sequence[Path], request: SplitRequest, by_directory: bool = False
) -> list[Path]:
    """Returns those of `paths` that fall in `request.split`, which is train or val.

    Roboflow's augmented copies of an image stay together. With `by_directory`, so do the frames of
    a video.
    """
    names = [Path(get_relative_path(path, request.root)) for path in paths]
    if by_directory and len({name.parent for name in names}) > 1:
        names = [Path(name.parent.name) for name in names]
    else:
        names = [name.with_name(ROBOFLOW_HASH.sub("", name.name)) for name in names]
    if len(set(names)) < 2:
        raise UserError(
            f"{request.root} has one image for train and val. It needs at least two, as one is "
            "held out. To score it, set --split=all."
        )
    in_val = folder.choose_held_out(names, request.held_out)
    return [p for p, val in zip(paths, in_val, strict=True) if val == (request.split == "val")]


def make_training_builder(paths: Sequence[Path], request: SplitRequest) -> Builder:
    """Returns the builder of the images that `select_images` leaves for training.

    It has the fingerprint that `folder` gives the same images, so a run resumes with either.
    """
    paths = sorted(paths)
    return UnscorableBuilder(
        "folder",
        "train",
        IMAGE_FEATURES,
        list_items=partial(list, paths),
        make_example=partial(folder.make_downscaled_example, request.root, request.min_size),
        settings={"side": request.min_size},
        root=request.root,
        files=paths,
        shard_size=32,
        version=2,
        mask_error=f"{request.root} has no val subset, so its train split is read without masks. "
        "Omit --split to score it.",
    )


def make_image_builder(
    name: str,
    split: str,
    root: Path,
    image_directory: Path,
    paths: Sequence[Path],
    mask_error: str,
) -> Builder:
    """Returns the builder of `paths` without masks. `mask_error` says why there are none."""
    return UnscorableBuilder(
        name,
        split,
        IMAGE_FEATURES,
        list_items=partial(_list_unscorable_images, paths, split, mask_error),
        make_example=partial(_make_image_example, image_directory),
        root=root,
        files=paths,
        mask_error=mask_error,
    )


def describe_missing_masks(paths: Sequence[Path]) -> str:
    """Returns a message that names the first missing file, or "" if all of `paths` exist."""
    if not (missing := [path for path in paths if not is_file(path)]):
        return ""
    return (
        f"{len(missing)} of the {len(paths)} masks are missing, such as {missing[0]}. Scoring "
        "needs a mask for every image of the split."
    )


def _make_image_example(image_directory: Path, path: Path) -> Example:
    return {
        "name": path.relative_to(image_directory).as_posix(),
        IMAGE_HASH: hash_image(read_image(path)),  # raises UserError if it cannot be decoded
        "image": path.read_bytes(),
    }


def _list_unscorable_images(paths: Sequence[Path], split: str, mask_error: str) -> Sequence[Path]:
    if split != "train":
        log.warning("Warning: the %s split is read without masks. %s", split, mask_error)
    return paths
