"""The `synthetic` dataset, generated from fixed seeds."""

from functools import partial

import numpy as np

from ocd.data.builder import IMAGE_FEATURES, MASK_FEATURES, Builder, make_per_object_feature
from ocd.data.dataset import Example
from ocd.data.images import encode_png
from ocd.data.scenes import SyntheticScene, draw_scene

SPLIT_SEEDS = {"train": 0, "val": 1}
FEATURES = {
    **IMAGE_FEATURES,
    **MASK_FEATURES,  # the category is the kind of shape
    "colours": make_per_object_feature(dtype=np.int32),
    "positions": make_per_object_feature(2),
    "radii": make_per_object_feature(),
    "rotations": make_per_object_feature(2),
}
PROPERTIES = {
    "shape": "categories",
    "colour": "colours",
    "position": "positions",
    "radius": "radii",
    "rotation": "rotations",
}


def make_builder(split: str, count: int, size: int) -> Builder:
    return Builder(
        "synthetic",
        split,
        FEATURES,
        list_items=lambda: range(count),
        make_example=partial(_make_example, split, size),
        settings={"count": count, "size": size},
        shard_size=2048,
        properties=PROPERTIES,
        version=2,
    )


def generate_scene(split: str, size: int, index: int) -> SyntheticScene:
    return draw_scene(np.random.default_rng([SPLIT_SEEDS[split], index]), size)


def _make_example(split: str, size: int, index: int) -> Example:
    scene = generate_scene(split, size, index)
    return {
        "name": f"{index:06}.png",
        "image": encode_png(scene.image),
        "instances": encode_png(scene.instances.astype(np.uint16)),
        "categories": np.array([shape.kind for shape in scene.shapes], np.int32),
        "colours": np.array([shape.colour for shape in scene.shapes], np.int32),
        "positions": np.array([shape.position for shape in scene.shapes], np.float32),
        "radii": np.array([shape.radius for shape in scene.shapes], np.float32),
        "rotations": np.array([shape.orientation for shape in scene.shapes], np.float32),
    }
