"""The `davis` dataset: the frames of DAVIS 2017 or 2016, with ids that persist in a sequence."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np

from ocd.data.builder import IMAGE_FEATURES, INSTANCES, Builder
from ocd.data.dataset import Example
from ocd.data.image_hash import IMAGE_HASH, hash_image
from ocd.data.images import encode_png, find_images, read_image, read_mask_for_image
from ocd.data.sources import splits
from ocd.data.sources.coco import OVERLAP
from ocd.data.sources.image_index import get_mask_path, read_lines
from ocd.errors import UserError

RESOLUTIONS = ("480p", "Full-Resolution", "1080p")
MASK_DIRECTORIES = ("Annotations", "Annotations_unsupervised")
LIST_DIRECTORIES = ("2017", "2019", "2016", "480p", "1080p")  # under ImageSets/
SUBSETS = ("train", "val", "test-dev")
VOID = 255


@dataclass(frozen=True)
class Layout:
    image_directory: Path
    mask_directory: Path
    subsets: dict[str, Path | None]  # the list of each; None stands for every sequence
    is_binary: bool  # DAVIS 2016, where 255 is the one object and not void


def find_layout(directory: Path) -> Layout | None:
    for root in (directory, directory / "DAVIS"):
        for resolution in RESOLUTIONS:
            if not (images := root / "JPEGImages" / resolution).is_dir():
                continue
            candidates = [root / name / resolution for name in MASK_DIRECTORIES]
            masks = next((path for path in candidates if path.is_dir()), candidates[0])
            for name in LIST_DIRECTORIES:
                paths = [root / "ImageSets" / name / f"{subset}.txt" for subset in SUBSETS]
                if lists := [path for path in paths if path.is_file()]:
                    return Layout(images, masks, {p.stem: p for p in lists}, name in RESOLUTIONS)
            return Layout(images, masks, {"default": None}, is_binary=False)
    return None


def make_builder(request: splits.SplitRequest) -> Builder:
    if (layout := find_layout(request.root)) is None:
        raise UserError(
            f"{request.root} is not DAVIS. Expected JPEGImages/480p/<sequence>/00000.jpg, "
            "Annotations/480p/ and ImageSets/2017/. See https://davischallenge.org."
        )
    subset, is_shared = splits.choose_subset(layout.subsets, request)
    images = layout.image_directory
    paths = _list_frames(images, layout.subsets[subset])
    if is_shared:
        paths = splits.select_images(paths, request, by_directory=True)
    masks = [get_mask_path(path, images, layout.mask_directory) for path in paths]
    if mask_error := splits.describe_missing_masks(masks):
        return splits.make_image_builder(
            "davis", request.split, request.root, images, paths, mask_error
        )
    return Builder(
        "davis",
        request.split,
        IMAGE_FEATURES | INSTANCES | OVERLAP,
        list_items=partial(list, list(zip(paths, masks, strict=True))),
        make_example=partial(_make_example, images, layout.is_binary),
        root=request.root,
        files=paths,
        optional_files=masks,
    )


def _list_frames(image_directory: Path, list_path: Path | None) -> list[Path]:
    """A line of `list_path` is a sequence's name or, in DAVIS 2016, ends with a mask's path."""
    if list_path is None:
        return find_images(image_directory)
    lines = map(PureWindowsPath, read_lines(list_path))
    sequences = sorted({line.parent.name or line.name for line in lines})
    if missing := [name for name in sequences if not (image_directory / name).is_dir()]:
        raise UserError(
            f"{image_directory} lacks {len(missing)} of the {len(sequences)} sequences that "
            f"{list_path} lists, such as {missing[0]}. Complete the download."
        )
    return [path for name in sequences for path in find_images(image_directory / name)]


def _make_example(image_directory: Path, is_binary: bool, item: tuple[Path, Path]) -> Example:
    path, mask_path = item
    image = read_image(path)
    instances = read_mask_for_image(image, mask_path)
    if is_binary:
        instances = np.sign(instances)
    void = instances == VOID
    return {
        "name": path.relative_to(image_directory).as_posix(),
        "image": path.read_bytes(),
        IMAGE_HASH: hash_image(image),
        "instances": encode_png(np.where(void, 0, instances).astype(np.uint16)),
        "overlap": encode_png(void.astype(np.uint8)),
    }
