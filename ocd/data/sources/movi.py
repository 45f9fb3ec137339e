"""The `movi_c` and `movi_e` datasets, from Kubric's TFRecords or the CODA authors' frames."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ocd.data.builder import (
    IMAGE_FEATURES,
    MASK_FEATURES,
    Builder,
    make_per_object_feature,
    require_files,
)
from ocd.data.dataset import Example
from ocd.data.images import encode_png, read_image, read_mask_for_image
from ocd.data.sources import kubric
from ocd.errors import UserError

NAMES = ("movi_c", "movi_e")
SPLIT_DIRECTORIES = {"train": "train", "val": "validation"}
FRAMES = 24
OFFICIAL = {"val": 250 * FRAMES}  # without dataset_info.json; the train sizes of C and E differ
LABELS = MASK_FEATURES | {
    "positions": make_per_object_feature(2),
    "boxes": make_per_object_feature(24),
}
PROPERTIES = {"position": "positions", "box": "boxes", "category": "categories"}


def detect_variant(root: Path) -> str | None:
    found = [
        n for n in NAMES if any(kubric.find_shards(root, n, s) for s in SPLIT_DIRECTORIES.values())
    ]
    if len(found) > 1:
        raise UserError(f"{root} has both MOVi-C and MOVi-E. Give the directory of one of them.")
    frames = any(
        any(root.glob(f"{split}/*/*_instances.json")) for split in SPLIT_DIRECTORIES.values()
    )
    return found[0] if found else "movi" if frames else None


def make_builder(name: str, split: str, root: Path) -> Builder:
    """Returns the builder, with masks for val only. Frame directories do not name the variant."""
    has_labels = split == "val"
    subset = SPLIT_DIRECTORIES[split]
    builder_kwargs: dict[str, Any] = {"official_count": OFFICIAL.get(split), "split": split}
    builder_kwargs["features"] = IMAGE_FEATURES | LABELS if has_labels else IMAGE_FEATURES
    if has_labels:
        builder_kwargs |= {"properties": PROPERTIES, "version": 2}
    if shards := kubric.find_shards(root, name, subset):
        builder_kwargs["official_count"] = (
            kubric.count_frames(shards, subset) or builder_kwargs["official_count"]
        )
        return Builder(
            name,
            list_items=partial(kubric.list_frames, shards, subset),
            make_example=partial(_make_record_example, has_labels),
            files=shards,
            shard_size=5 * FRAMES,
            root=shards[0].parent,
            **builder_kwargs,
        )

    # Any of a frame's files counts, so that a mask whose image is missing is noticed.
    found = root.glob(f"{subset}/*/[0-9]*")
    if not (stems := sorted({p.with_name(p.stem.partition("_")[0]) for p in found})):
        raise UserError(
            f"{root} has no frames like {subset}/00000000/00000000.jpg, and no records "
            f"like {name}/256x256/1.0.0/{name}-{subset}.tfrecord-00000-of-*. Copy "
            f"{name}/256x256 from gs://kubric-public/tfds."
        )
    suffixes = (".jpg", "_mask.png", "_instances.json") if has_labels else (".jpg",)
    items = [[stem.with_name(stem.name + suffix) for suffix in suffixes] for stem in stems]
    return Builder(
        "movi",
        list_items=partial(list, items),
        make_example=_make_file_example,
        root=root,
        files=require_files(items),
        **builder_kwargs,
    )


def _make_record_example(has_labels: bool, item: kubric.Frame) -> Example:
    frame = kubric.read_frame(*item)
    source_name = f"{frame['name']} in {item[0]}"
    image = read_image(frame["video"], source_name)
    example: Example = {"name": frame["name"], "image": frame["video"]}
    if has_labels:
        instances = read_mask_for_image(image, frame["segmentations"], f"The mask of {source_name}")
        example |= _make_labels(instances, frame, source_name)
    return example


def _make_file_example(files: list[Path]) -> Example:
    frame, *labels = files
    image = read_image(frame)
    example: Example = {"name": f"{frame.parent.name}/{frame.name}", "image": frame.read_bytes()}
    if labels:
        mask, objects = labels
        try:
            example |= _make_labels(
                read_mask_for_image(image, mask), json.loads(objects.read_bytes()), mask
            )
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{objects} does not give each object's category, image_positions and bboxes_3d "
                f"({error!r})."
            ) from error
    return example


def _make_labels(
    instances: np.ndarray, objects: dict[str, Any], source_name: Path | str
) -> Example:
    if instances.max() > (count := len(objects["category"])):
        raise UserError(f"{source_name} has more objects in its mask than are listed for it.")
    return {
        "instances": encode_png(instances.astype(np.uint16)),
        "categories": np.array(objects["category"], np.int32),
        "positions": np.array(objects["image_positions"], np.float32).reshape(count, 2),
        "boxes": np.array(objects["bboxes_3d"], np.float32).reshape(count, 24),
    }
