"""A dataset that a user's function returns, as a sequence of arrays for each split.

Nothing tells when the function's code or files change. So every example is read and hashed each
time, and those hashes identify the build.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ocd.config.components import check_signature, import_component, keep_traceback
from ocd.config.validation import require_condition
from ocd.data.builder import IMAGE_FEATURES, INSTANCES, Builder
from ocd.data.dataset import Example
from ocd.data.images import encode_png
from ocd.data.sources.coco import IS_ANNOTATED
from ocd.data.transforms import renumber_labels
from ocd.storage import hash_json

NAME = "imported"
MAX_INSTANCES = 2**16 - 1  # per image, since masks are stored in 16 bits


class Arrays(NamedTuple):
    image: np.ndarray
    instances: np.ndarray | None

    def compute_hash(self) -> str:
        arrays = (np.ascontiguousarray(array) for array in self if array is not None)
        return hash_json([(array.shape, hashlib.sha256(array).hexdigest()) for array in arrays])


def make_builder(split: str, import_path: str, kwargs: dict[str, Any]) -> Builder:
    description = f"data.name={import_path}"
    examples = _call_function(split, import_path, kwargs, description)

    def read_example(index: int) -> Arrays:
        example_description = f"Example {index} of the {split} split of {description}"
        with keep_traceback(example_description):  # a lazy image is read when it is converted
            return _convert_example(examples[index], example_description)

    hashes = []
    has_masks = False
    for index in tqdm(range(len(examples)), "hash", unit="image", leave=False, disable=None):
        arrays = read_example(index)
        hashes.append(arrays.compute_hash())
        has_masks |= arrays.instances is not None

    def make_example(index: int) -> Example:
        image, instances = arrays = read_example(index)
        require_condition(
            arrays.compute_hash() == hashes[index],
            f"Example {index} of {description} changes each time it is read. Remove or seed its "
            "randomness: data.crops and data.flip augment the images.",
        )
        record: Example = {"name": f"{index:06}.png", "image": encode_png(image)}
        if has_masks:
            mask = np.zeros(image.shape[:2], np.uint16) if instances is None else instances
            record |= {"instances": encode_png(mask), "is_annotated": instances is not None}
        return record

    return Builder(
        NAME,
        split,
        IMAGE_FEATURES | (INSTANCES | IS_ANNOTATED if has_masks else {}),
        list_items=lambda: range(len(hashes)),
        make_example=make_example,
        settings={"content": hash_json(hashes)},
        root=Path(import_path),  # which messages show
        is_imported=True,
    )


def _call_function(split: str, import_path: str, kwargs: dict[str, Any], description: str) -> Any:
    function = import_component("data.name", import_path)
    check_signature(function, description, "(split, **data.kwargs)", split, **kwargs)
    with keep_traceback(description):
        examples = function(split, **kwargs)
    require_condition(
        hasattr(examples, "__len__")
        and hasattr(examples, "__getitem__")
        and not isinstance(examples, Mapping),
        f"{description} must return a sequence of dictionaries, such as a list, but returns a "
        f"{type(examples).__name__}.",
    )
    remedy = " To train without validation, set eval_every=0." if split == "val" else ""
    require_condition(
        len(examples) > 0, f"{description} returns no examples for '{split}'.{remedy}"
    )
    return examples


def _convert_example(example: Any, description: str) -> Arrays:
    """Validates one example, and renumbers its instances from 1."""
    require_condition(
        isinstance(example, Mapping) and "image" in example,
        f"{description} must be a dictionary with 'image', but is "
        f"{list(example) if isinstance(example, Mapping) else type(example).__name__}.",
    )
    image = np.asarray(example["image"])
    require_condition(
        image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size > 0,
        f"{description} must have an image of uint8 and shape (h, w, 3), but has {image.dtype} and "
        f"{image.shape}.",
    )
    if example.get("instances") is None:
        return Arrays(image, None)
    instances = np.asarray(example["instances"])
    require_condition(
        instances.dtype.kind in "biu" and instances.shape == image.shape[:2],
        f"{description} must have instances of integers and shape {image.shape[:2]}, but has "
        f"{instances.dtype} and {instances.shape}.",
    )
    require_condition(
        instances.min() >= 0,
        f"{description} has the instance id {instances.min()}. Use 0 for the background, and "
        "positive ids for objects.",
    )
    instances = renumber_labels(instances.astype(np.int64))
    require_condition(
        instances.max() <= MAX_INSTANCES, f"{description} has over {MAX_INSTANCES} instances."
    )
    return Arrays(image, instances.astype(np.uint16))
