"""The `voc` dataset: PASCAL VOC as in its archives, as the CODA authors lay it out, or exported."""

import logging
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
from jaxtyping import Int
from PIL import Image

from ocd.data.builder import IMAGE_FEATURES, INSTANCES, Builder, require_files
from ocd.data.dataset import Example
from ocd.data.image_hash import IMAGE_HASH, hash_image
from ocd.data.images import encode_png, find_images, read_image, read_mask_for_image
from ocd.data.sources import splits
from ocd.data.sources.coco import OVERLAP
from ocd.data.sources.image_index import get_mask_path, match_names, read_lines, resolve_names
from ocd.data.transforms import renumber_labels
from ocd.errors import UserError

MASK_DIRECTORIES = ("SegmentationObject", "SegmentationClass")
ROOTS = ("", "VOC2012", "VOCdevkit/VOC2012", "VOC2007", "VOCdevkit/VOC2007")  # under data.dir
VOID = 255
OFFICIAL = {"train": 10_582, "val": 1_449}
OFFICIAL_NAME = re.compile(r"20(0[7-9]|1[0-2])_\d{6}")  # of VOC 2012's images
# An image's name, with or without its directory, its suffix and its mask's path.
LIST_LINE = re.compile(r"(?:.*?JPEGImages[/\\])?(.*?)(?:\.(?:jpe?g|png)(?:\s.*\.png)?)?", re.I)
SBD = "benchmark_RELEASE/dataset"
SBD_URL = "https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/semantic_contours/benchmark.tgz"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    root: Path
    image_directory: Path
    subsets: dict[str, Path | None]  # the list of each; None stands for every image


def find_layout(directory: Path) -> Layout | None:
    for root in (directory / name for name in ROOTS):
        if (root / "images").is_dir() and (root / "sets/val.txt").is_file():
            return Layout(root, root / "images", _find_lists(root / "sets"))
        if (images := root / "JPEGImages").is_dir():
            for task in ("Segmentation", "Main"):
                if subsets := _find_lists(root / "ImageSets" / task):
                    return Layout(root, images, subsets)
            if any((root / name).is_dir() for name in MASK_DIRECTORIES):
                return Layout(root, images, {"default": None})
    return None


def make_builder(request: splits.SplitRequest) -> Builder:
    """VOC 2012's `train` is the `trainaug` list, most of which has no masks, so none is read."""
    if (layout := find_layout(request.root)) is None:
        raise UserError(
            f"{request.root} is not PASCAL VOC 2012 or in its layout. It should hold JPEGImages/ "
            "and ImageSets/Segmentation/, itself or in VOCdevkit/VOC2012, or else images/ and "
            "sets/val.txt. See "
            "http://host.robots.ox.ac.uk/pascal/VOC/voc2012/."
        )
    split, images = request.split, layout.image_directory
    official, files = _is_official(layout), find_images(images)
    subset, is_shared = splits.choose_subset(list_subsets(layout), request)
    if subset == "train" and official:
        names = _read_trainaug(request.root, layout)
        paths = resolve_names(names, images, files, Path("trainaug.txt"), ".jpg")
    else:
        paths = _list_images(layout, subset, files)
    if splits.get_split(subset) == "train":
        paths = _remove_evaluation_images(paths, layout, files)
    if is_shared:
        paths = splits.select_images(paths, request)
        if split == "train":
            return splits.make_training_builder(paths, request)

    mask_directories = [layout.root / name for name in MASK_DIRECTORIES if split != "train"]
    if not official:
        mask_directories = [path for path in mask_directories if path.is_dir()]
    items = [[path, *(get_mask_path(path, images, d) for d in mask_directories)] for path in paths]
    if split == "train":
        mask_error = "VOC's train split is read without masks. Omit --split to score it."
    elif layout.root / MASK_DIRECTORIES[0] not in mask_directories:
        mask_error = f"{layout.root} has no {MASK_DIRECTORIES[0]}/. Scoring needs instance masks."
    elif subset != "val":
        mask_error = splits.describe_missing_masks([mask for _, *masks in items for mask in masks])
    else:
        mask_error = ""
    if mask_error:
        builder = splits.make_image_builder("voc", split, layout.root, images, paths, mask_error)
    else:
        classes = {"classes": INSTANCES["instances"]} if len(mask_directories) > 1 else {}
        builder = Builder(
            "voc",
            split,
            IMAGE_FEATURES | INSTANCES | classes | OVERLAP,  # overlap is 1 on the void borders
            list_items=partial(list, items),
            make_example=partial(_make_example, images, (layout.root / "labelmap.txt").is_file()),
            root=layout.root,
            files=require_files(items),
        )
    return replace(builder, official_count=OFFICIAL.get(split) if official else None)


def list_subsets(layout: Layout) -> list[str]:
    """VOC 2012 has `train` even without its list, so that `val` is never trained on."""
    if _is_official(layout):
        return ["train", *(name for name in layout.subsets if splits.get_split(name) != "train")]
    return list(layout.subsets)


def read_list(path: Path) -> list[str]:
    """Returns the sorted names in a split list, without suffixes. They may have dots and spaces."""
    matches = map(LIST_LINE.fullmatch, read_lines(path))
    return sorted({match[1] for match in matches if match})


def _find_lists(directory: Path) -> dict[str, Path | None]:
    """Omits per-class lists such as cat_val.txt, alternatives to a usual list, and empty lists.

    An empty val.txt stays, so that reading it fails and training images are not scored instead.
    """
    paths = sorted(directory.glob("[!.]*.txt"))
    lists = {path.stem: path for path in paths if path.stem == "val" or path.stat().st_size}
    names = [name for name in lists if not any(name.endswith(f"_{other}") for other in lists)]
    for standard_name in ("trainaug", "train", "trainval", "val", "test"):
        if standard_name in names:
            split = splits.get_split(standard_name)
            names = [
                name for name in names if name == standard_name or splits.get_split(name) != split
            ]
    return {name: lists[name] for name in names}


def _is_official(layout: Layout) -> bool:
    if (path := layout.subsets.get("val")) is None:
        return False
    return all(OFFICIAL_NAME.fullmatch(PureWindowsPath(name).name) for name in read_list(path))


def _list_images(layout: Layout, subset: str, files: list[Path]) -> list[Path]:
    if (path := layout.subsets[subset]) is None:
        return files
    return resolve_names(read_list(path), layout.image_directory, files, path, ".jpg")


def _remove_evaluation_images(paths: list[Path], layout: Layout, files: list[Path]) -> list[Path]:
    """Returns `paths` without the images of val and test, which a list such as trainval has."""
    lists = [p for name, p in layout.subsets.items() if p and splits.get_split(name) != "train"]
    names = [name for path in lists for name in read_list(path)]
    held_out = set(match_names(names, layout.image_directory, files, ".jpg").values())
    remaining = [path for path in paths if path not in held_out]
    if not remaining:  # a smoke test on one image; `evaluate` excludes the image by its content
        log.warning("Warning: every training image of %s is also in val or test.", layout.root)
    elif len(remaining) < len(paths):
        log.info(
            "Training omits %d images that are also in val or test.", len(paths) - len(remaining)
        )
    return remaining or paths


def _read_trainaug(directory: Path, layout: Layout) -> list[str]:
    val_list = layout.subsets["val"]
    assert val_list is not None
    if (listed := val_list.with_name("trainaug.txt")).is_file():
        return read_list(listed)
    sbd = directory / SBD
    parts = [val_list.with_name("train.txt"), sbd / "train.txt", sbd / "val.txt"]
    if not all(part.is_file() for part in parts):
        raise UserError(
            f"{listed} is missing: the papers train on it, but VOC's archive lacks it. Put a copy "
            f"there, or unpack the train.txt and val.txt of SBD ({SBD_URL}) into {sbd}. "
            "The list is then made from those and VOC's train.txt, less VOC's val.txt."
        )
    names = {name for part in parts for name in read_list(part)}
    return sorted(names - set(read_list(val_list)))


def _make_example(image_directory: Path, has_color_masks: bool, files: list[Path]) -> Example:
    path, *mask_paths = files
    image = read_image(path)
    if has_color_masks:
        masks = [_read_color_mask(image, mask_path) for mask_path in mask_paths]
        void = np.zeros_like(masks[0], bool)
        masks[1:] = [np.where(masks[0] > 0, classes + 1, 0) for classes in masks[1:]]
    else:
        masks = [read_mask_for_image(image, mask_path) for mask_path in mask_paths]
        void = np.any([mask == VOID for mask in masks], axis=0)
    example = {
        "name": path.relative_to(image_directory).as_posix(),
        "image": path.read_bytes(),
        IMAGE_HASH: hash_image(image),
        "overlap": encode_png(void.astype(np.uint8)),
    }
    for key, mask in zip(("instances", "classes"), masks, strict=False):
        example[key] = encode_png(np.where(void, 0, mask).astype(np.uint16))
    return example


def _read_color_mask(image: Image.Image, path: Path) -> Int[np.ndarray, "h w"]:
    """Numbers the colors of a mask that CVAT wrote beside its labelmap.txt. Black is 0."""
    if (mask := read_image(path)).size != image.size:
        raise UserError(
            f"{path} is {mask.width} x {mask.height}, but its image is {image.width} x "
            f"{image.height}. Export the images and the masks together."
        )
    return renumber_labels(np.asarray(mask) @ np.array([1 << 16, 1 << 8, 1])).astype(np.int32)
