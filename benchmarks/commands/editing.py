"""Measures how well a model reconstructs synthetic scenes, and removes their objects."""

import json
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tqdm import tqdm

import ocd
from benchmarks.commands import make_parser
from ocd.data.scenes import SyntheticScene
from ocd.data.sources import synthetic
from ocd.evaluation.image_quality.fidelity import compute_pixel_metrics
from ocd.evaluation.segmentation.protocol import average_over_images

RemoveSlot = Callable[[ocd.Scene, int], ocd.Scene]


def remove_single_slot(scene: ocd.Scene, slot: int) -> ocd.Scene:
    """Unlike `Scene.without`, this keeps the slot's duplicates."""
    return replace(scene, present=np.arange(len(scene.slots)) != slot)


def check_removals(
    model: ocd.Model, truth: SyntheticScene, scene: ocd.Scene, seed: int, remove: RemoveSlot
) -> list[bool]:
    """Returns, for each object, whether removing its slot makes it closer to the background.

    An object's slot is the one that covers most of its pixels.
    """
    regions = [truth.instances == index + 1 for index in range(len(truth.shapes))]
    slots = [int(np.bincount(scene.labels[region]).argmax()) for region in regions]
    edited_scenes = [remove(scene, slot) for slot in slots]
    generated_images = model.generate(edited_scenes, seed=seed).astype(float)
    return [
        np.square(generated_image - truth.background)[region].sum()
        < np.square(generated_image - truth.image)[region].sum()
        for generated_image, region in zip(generated_images, regions, strict=True)
    ]


def measure_editing(model: ocd.Model, split: str, scenes: int) -> dict[str, float]:
    pairs, removed, removed_single_slot = [], [], []
    for index in tqdm(range(scenes), unit="scene", disable=None):
        truth = synthetic.generate_scene(split, model.config.data.size, index)
        scene = model.encode(truth.image)
        pairs.append((truth.image, model.generate(scene, seed=index)))
        removed += check_removals(model, truth, scene, index, ocd.Scene.without)
        removed_single_slot += check_removals(model, truth, scene, index, remove_single_slot)
    errors = average_over_images(compute_pixel_metrics(*pair) for pair in pairs)
    return {
        "scenes": scenes,
        **errors,
        "mse_ratio": errors["mse"] / errors["mse_mean_colour"],
        "objects": len(removed),
        "removed": float(np.mean(removed)),
        "removed_one_slot": float(np.mean(removed_single_slot)),
    }


def main(argv: list[str]) -> None:
    parser = make_parser("editing")
    parser.add_argument("run", help="a run of demo or coda_demo")
    parser.add_argument("--split", choices=synthetic.SPLIT_SEEDS, default="val")
    parser.add_argument("--scenes", type=int, default=256)
    args = parser.parse_args(argv)
    print(json.dumps(measure_editing(ocd.load(args.run), args.split, args.scenes)))
