"""Synthetic inputs with the sizes of COCO's."""

import json
import os
from pathlib import Path

import numpy as np
from jaxtyping import Int
from PIL import Image

from ocd.evaluation.segmentation.protocol import GroundTruth
from ocd.masks.resize import compute_labels

# About COCO's means.
WIDTH, HEIGHT = 640, 480
OBJECT_COUNT = 7
VERTEX_COUNT = 24
CLASS_COUNT = 3
# As in CODA's recipe.
SLOT_COUNT = 7
LOADER_BATCH_SIZE = 32


def write_coco_dataset(root: Path, count: int, split: str = "val") -> list[Path]:
    rng = np.random.default_rng(0)
    for directory in ("annotations", f"{split}2017"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    angles = np.linspace(0, 2 * np.pi, VERTEX_COUNT, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    images = []
    annotations = []
    for index in range(count):
        path = root / f"{split}2017/{index:06}.jpg"
        if index < 100:  # the others are hard links to these, to save disk space
            noise = Image.fromarray(rng.integers(0, 256, (HEIGHT // 3, WIDTH // 3, 3), np.uint8))
            noise.resize((WIDTH, HEIGHT)).save(path, quality=85)
        else:
            os.link(root / f"{split}2017/{index % 100:06}.jpg", path)
        images.append({"id": index, "file_name": path.name, "width": WIDTH, "height": HEIGHT})
        for _ in range(OBJECT_COUNT):
            outline = rng.uniform(100, 380, 2) + circle * rng.uniform(20, 100, (VERTEX_COUNT, 1))
            polygon = outline.round(2).ravel().tolist()
            annotations.append({"image_id": index, "category_id": 1, "segmentation": [polygon]})
    content = json.dumps({"images": images, "annotations": annotations})
    (root / f"annotations/instances_{split}2017.json").write_text(content)
    return sorted(root.glob(f"{split}2017/*"))


def generate_label_map(seed: int, count: int, size: tuple[int, int]) -> Int[np.ndarray, "h w"]:
    return compute_labels(np.random.default_rng(seed).random((count, 6, 6), np.float32), size)


def generate_mask_pairs(count: int) -> list[tuple[GroundTruth, Int[np.ndarray, "512 512"]]]:
    """Returns each image's ground truth and predicted labels."""
    size = (512, 512)
    classes = np.arange(OBJECT_COUNT) % CLASS_COUNT + 1
    pairs = []
    for seed in range(0, 3 * count, 3):
        instances = generate_label_map(seed, 1 + OBJECT_COUNT, size)
        overlap = (generate_label_map(seed + 1, 30, size) == 0) & (instances > 0)
        pairs.append(
            (
                GroundTruth(instances, overlap, classes),
                generate_label_map(seed + 2, SLOT_COUNT, size),
            )
        )
    return pairs
