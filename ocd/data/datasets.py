"""Resolves the `data` section of a config to a builder."""

import copy
import math
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ocd.config.components import is_import_path
from ocd.config.schema.constants import DATASETS
from ocd.data.builder import Builder
from ocd.data.file_stats import clear_listing_cache, is_file
from ocd.data.images import OUTPUT_MARKER, read_mask, walk_images
from ocd.data.sources import (
    clevrtex,
    coco,
    davis,
    detections,
    ffhq,
    folder,
    imported,
    movi,
    octscenes,
    splits,
    synthetic,
    tool_exports,
    video_directory,
    voc,
)
from ocd.data.sources.directory_names import IMAGE_DIRECTORY, list_directories
from ocd.data.transforms import crop_mask_center
from ocd.errors import UserError
from ocd.storage import to_path

SPLITS = {
    "train": "train",
    "train2017": "train",
    "trainaug": "train",
    "val": "val",
    "val2017": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "all": "all",
}
# Paths that mark a subdirectory of data.dir as a dataset with masks or evaluation images.
NESTED_DATASET_PATTERNS = (
    "Annotations*/480p",
    "SegmentationObject",
    "SegmentationClass",
    "VOCdevkit",
    "annotations/instances_[vVtT][aAeE]*.json",
    "valid/_annotations.coco.json",
)


def resolve_dataset_name(data: ConfigDict) -> str:
    if is_import_path(data.name):
        if data.dir:
            raise UserError(
                f"{data.name} is not given data.dir, so {data.dir} would be ignored. Pass the "
                "directory in data.kwargs."
            )
        return imported.NAME
    if data.name not in ("auto", *DATASETS):
        raise UserError(
            f"There is no dataset '{data.name}'. Choose one of: {', '.join(DATASETS)}, or give an "
            "import path, 'module:function'."
        )
    if data.kwargs:
        raise UserError(f"data.kwargs is for an import path, not for data.name={data.name}.")
    if data.name == "synthetic" and data.dir:
        raise UserError(
            f"The synthetic dataset reads no files, so {data.dir} would be ignored. To use it, "
            "train the photos preset or set data.name."
        )
    if data.name != "synthetic" and not data.dir:
        raise UserError(
            "Say where the images are: --config.data.dir=DIR to train, --data=DIR to score."
        )
    if data.name == "auto":
        root = _resolve_root(data)
        return _detect_dataset(root, bool(data.masks)) if root.is_dir() else "folder"
    if data.name == "coco" and not coco.find_year(root := _resolve_directory(data.dir)):
        # For data.name, a tool's export is a COCO dataset too.
        return _detect_export_tool(root) or "coco"
    return data.name


def get_default_split(data: ConfigDict) -> str:
    """Returns the split to score: `val`, else `test`, or `all` if the dataset has one split."""
    name = resolve_dataset_name(data)
    if subsets := _list_subsets(name, data):
        return splits.get_scored_split(subsets)
    return "all" if name == "folder" else "val"


def resolve_split(data: ConfigDict, split: str | None) -> str:
    """Returns the split to score for `--split`. The name of an export's only subset means `all`."""
    if not split:
        return get_default_split(data)
    subsets = _list_subsets(resolve_dataset_name(data), data)
    return "all" if set(map(splits.get_split, subsets)) == {SPLITS.get(split)} else split


def find_builder(data: ConfigDict, split: str, min_size: int = 0) -> Builder:
    """Checks that the files are there, without reading any image but an imported one.

    A dataset that stores downscaled images keeps their short side at `min_size` or more.
    """
    name = resolve_dataset_name(data)
    root = _resolve_root(data)
    if name in ("voc", "davis", *tool_exports.TOOLS) or (
        split == "test" and _list_subsets(name, data)
    ):
        choices = ["train", "val", "test", "all"]
    else:
        choices = ["train", "val", "all"] if name == "folder" else ["train", "val"]
    if SPLITS.get(split) not in choices:
        raise UserError(
            f"There is no split '{split}' in {name}. Choose train, val or, for a directory of "
            "images, all. An export may also have test."
        )
    if data.masks and name != "folder":
        raise UserError(
            f"Masks in {data.masks} are for a plain directory of images, not for {name}."
        )

    split = SPLITS[split]
    stored_size = math.ceil(data.size / data.min_crop)  # for the smallest crop
    stored_size = max(stored_size, min_size)
    request = splits.SplitRequest(split, root, data.held_out, stored_size)
    match name:
        case "synthetic":
            count = data.train_scenes if split == "train" else data.val_scenes
            return synthetic.make_builder(split, count, data.size)
        case imported.NAME:
            return imported.make_builder(split, data.name, data.kwargs)
        case "coco":
            return coco.make_official_layout_builder(split, root)
        case "voc":
            return voc.make_builder(request)
        case "davis":
            return davis.make_builder(request)
        case _ if name in tool_exports.TOOLS:
            return tool_exports.make_builder(request)
        case "movi" | "movi_c" | "movi_e":
            return movi.make_builder(name, split, root)
        case "clevrtex":
            return clevrtex.make_builder(split, root)
        case "octscenes":
            return octscenes.make_builder(split, root)
        case "ffhq":
            return ffhq.make_builder(split, root, stored_size)
    if _has_annotation_file(data):
        return detections.make_annotated_builder(to_path(data.masks), request)
    masks = _resolve_directory(data.masks) if data.masks else None
    return video_directory.make_builder(request, masks, detects_layout=data.name == "auto")


def check_folder_dataset_files(data: ConfigDict) -> None:
    """Raises UserError if `data.name=folder` would skip images or read masks as photos.

    Call it unless a stored run was trained on exactly those files.
    """
    if _has_annotation_file(data):
        return
    if data.name == "folder" and not video_directory.has_only_videos(root := _resolve_root(data)):
        folder.reject_misread_files(root, _resolve_directory(data.masks) if data.masks else None)


def _has_annotation_file(data: ConfigDict) -> bool:
    return bool(data.masks) and is_file(to_path(data.masks))


def _resolve_root(data: ConfigDict) -> Path:
    """Returns `data.dir`, which for a `folder` dataset may be one video file."""
    clear_listing_cache()
    if data.name in ("auto", "folder") and video_directory.is_video_file(path := to_path(data.dir)):
        return path
    return _resolve_directory(data.dir)


def _resolve_directory(text: str) -> Path:
    clear_listing_cache()
    if not (path := to_path(text)).is_dir():
        raise UserError(f"The data directory {path} does not exist, or is a file. Check the path.")
    return path


def _detect_dataset(root: Path, has_masks: bool) -> str:
    """Detects the layout of `root`, to keep masks and validation images out of training.

    With `has_masks`, or with masks/ beside a single subset, an annotation file is ignored.
    """
    if name := movi.detect_variant(root):
        return name
    layouts = {
        "coco": coco.find_year,
        "davis": davis.find_layout,
        "voc": voc.find_layout,
        "octscenes": octscenes.is_octscenes,
    }
    if name := next(
        (name for name, matches_layout in layouts.items() if matches_layout(root)), None
    ):
        return name
    if not has_masks and (name := _detect_export_tool(root)) and not _has_priority_masks(root):
        return name
    if clevrtex.is_clevrtex(root):  # late, as it may walk the whole tree
        return "clevrtex"
    _reject_nested_dataset(root)
    return "folder"


def _detect_export_tool(root: Path) -> str | None:
    return next((subset.tool for subset in tool_exports.find_subsets(root).values()), None)


def _has_priority_masks(root: Path) -> bool:
    """Returns whether masks/ in an export is the user's ground truth for its only subset."""
    return (
        (root / "masks").is_dir()
        and not (root / "masks" / OUTPUT_MARKER).exists()
        and any(IMAGE_DIRECTORY.fullmatch(path.name) and path.is_dir() for path in root.iterdir())
        and len(tool_exports.find_subsets(root)) == 1
    )


def _reject_nested_dataset(root: Path) -> None:
    directories = list_directories(root, list(walk_images(root, ancestors=())))
    for directory in sorted({path.parent for path in directories} - {root}):
        if any(any(directory.glob(pattern)) for pattern in NESTED_DATASET_PATTERNS):
            raise UserError(
                f"{root} contains the dataset {directory}, whose masks and validation images "
                "would be read as photos. Give that directory as data.dir or --data."
            )


def _list_subsets(name: str, data: ConfigDict) -> list[str]:
    """Returns the subsets that `data.dir` has, or none if the dataset's splits are fixed."""
    root = _resolve_root(data)
    if name == "folder" and data.name == "auto":
        return video_directory.list_subsets(root)
    if name == "voc" and (voc_layout := voc.find_layout(root)):
        return voc.list_subsets(voc_layout)
    if name == "davis" and (davis_layout := davis.find_layout(root)):
        return list(davis_layout.subsets)
    return list(tool_exports.find_subsets(root)) if name in tool_exports.TOOLS else []


def override_data_config(data: ConfigDict, name: str | None, root: Any, masks: Any) -> ConfigDict:
    """Returns a copy of `data`, overridden by `name`, `root` and `masks` where they are set."""
    data = copy.deepcopy(data)
    if (name or root) and name != data.name:
        data.kwargs = {}
    reads_no_directory = name == "synthetic" or is_import_path(name or "")
    if reads_no_directory or (root and str(to_path(root)) != data.dir):
        # FFHQ's numbered files could be anything, so only a run on it says what they are.
        is_ffhq = root and data.name == "ffhq" and ffhq.has_faces(to_path(root))
        data.update(name="ffhq" if is_ffhq else "auto", dir=str(root or ""), masks="")
    data.update(name=name or data.name, masks=str(masks or data.masks))
    return data


def require_masks(builder: Builder) -> None:
    """Raises UserError unless the split has ground-truth masks with at least one object."""
    if isinstance(builder, splits.UnscorableBuilder):
        raise UserError(builder.mask_error)
    if not builder.has_masks:
        raise UserError(
            f"The {builder.split} split of {builder.root} has no ground-truth masks to score "
            "against. Give an annotated dataset, as in --dataset=auto --data=DIR, or --masks=DIR."
        )
    if not any(_may_have_object(builder, item) for item in builder.list_items()):
        raise UserError(
            f"The {builder.split} split of {builder.root} has no object in any image's centre "
            "crop, so any masks would score 100 in FG-ARI. Annotate it, or set --split to another."
        )


def _may_have_object(builder: Builder, item: Any) -> bool:
    try:
        instances = read_mask(builder.make_example(item)["instances"])
    except UserError:
        return True  # the build reports this item, together with the other invalid ones
    return bool(crop_mask_center(instances, min(instances.shape)).any())
