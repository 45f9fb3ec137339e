"""The COCO-format directories of Roboflow, CVAT, Label Studio, FiftyOne and `ocd detect`."""

from dataclasses import dataclass
from pathlib import Path

from ocd.data.builder import Builder
from ocd.data.images import find_images
from ocd.data.sources import coco, detections, splits
from ocd.data.sources.coco_file import NotCocoFormatError, get_summary
from ocd.errors import UserError

# The annotation file and the image directory of one subset.
SUBSET_LAYOUTS = {
    "roboflow": ("_annotations.coco.json", ""),
    "label_studio": ("result.json", "images"),
    "fiftyone": ("labels.json", "data"),
}
TOOLS = ("cvat", *SUBSET_LAYOUTS, detections.NAME)
SUBSET_DIRECTORIES = ("train", "val", "valid", "validation", "test")
ROBOFLOW_README = "README.roboflow.txt"


@dataclass(frozen=True)
class Subset:
    tool: str
    image_directory: Path
    annotations: Path | None  # None for a Roboflow export in a format other than COCO


def find_subsets(root: Path) -> dict[str, Subset]:
    """Returns the subsets of the export in `root` by name, or nothing if it is no export."""
    if subset := _find_subset(root):
        return {"default": subset}
    subsets = {name: subset for name in SUBSET_DIRECTORIES if (subset := _find_subset(root / name))}
    if (root / ROBOFLOW_README).is_file():
        names = [name for name in SUBSET_DIRECTORIES if (root / name).is_dir()]
        return {name: subsets.get(name, Subset("roboflow", root / name, None)) for name in names}
    return subsets or _find_cvat_subsets(root) or _find_detection_subsets(root)


def make_builder(request: splits.SplitRequest) -> Builder:
    if not (subsets := find_subsets(request.root)):
        raise UserError(
            f"{request.root} is not an export in COCO format. Expected "
            "train/_annotations.coco.json (Roboflow), annotations/instances_<subset>.json (CVAT), "
            "result.json and images/ (Label Studio), or labels.json and data/ (FiftyOne)."
        )
    is_detect_output = any(subset.tool == detections.NAME for subset in subsets.values())
    if is_detect_output and (found := detections.find_detections(request.root)):
        return detections.make_builder(found, request)
    name, is_shared = splits.choose_subset(subsets, request)
    subset, split = subsets[name], request.split
    directory, annotations = subset.image_directory, subset.annotations
    if not directory.is_dir():
        raise UserError(f"{directory} is missing. Export the images with the annotations.")
    files = find_images(directory)
    if annotations:
        paths = coco.list_images(annotations, directory, files)
    else:
        paths = [path for path in files if not path.name.endswith("_mask.png")]
    selected = splits.select_images(paths, request) if is_shared else paths
    if is_shared and split == "train":
        return splits.make_training_builder(selected, request)
    if annotations:
        return coco.make_builder(
            subset.tool, split, request.root, annotations, directory, paths, selected
        )
    mask_error = f"{directory} has no _annotations.coco.json. Export it as COCO Segmentation."
    return splits.make_image_builder(
        subset.tool, split, request.root, directory, selected, mask_error
    )


def _find_subset(directory: Path) -> Subset | None:
    for tool, (file_name, image_directory) in SUBSET_LAYOUTS.items():
        annotations, images = directory / file_name, directory / image_directory
        is_candidate = annotations.is_file() and images.is_dir()
        if is_candidate and (tool == "roboflow" or _has_coco_format(annotations)):
            return Subset(tool, images, annotations)
    return None


def _has_coco_format(path: Path) -> bool:
    """Label Studio and FiftyOne write their other formats under the same file names."""
    try:
        get_summary(path)
    except NotCocoFormatError:
        return False
    return True


def _find_cvat_subsets(root: Path) -> dict[str, Subset]:
    subsets = {}
    for annotations in sorted(root.glob("annotations/instances_*.json")):
        name = annotations.stem.removeprefix("instances_")
        candidates = (root / "images" / name, root / name)
        directory = next((path for path in candidates if path.is_dir()), root / "images")
        subsets[name] = Subset("cvat", directory, annotations)
    return subsets


def _find_detection_subsets(root: Path) -> dict[str, Subset]:
    if not (found := detections.find_detections(root)):
        return {}
    subset = Subset(detections.NAME, found.image_directory, found.annotations)
    return dict.fromkeys(found.list_subsets(), subset)
