"""Measures how often a detected object's nearest neighbor in other images has its category.

A detection has a category if annotations of one category cover over half of its mask. Besides
`detect`'s embedding, it scores two other vectors under the same masks.
"""

import json
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from pycocotools.coco import COCO

import ocd
from benchmarks.commands import make_parser
from ocd.checkpoints.loader import ModelLoader
from ocd.data.images import read_image
from ocd.inference.detection import detect_objects
from ocd.inference.objectness import normalize_vectors
from ocd.inference.scene_encoder import SceneEncoder, load_pixels

MIN_SCORE = 0.5


def compute_accuracy(
    vectors: Float[np.ndarray, "n d"],
    categories: Int[np.ndarray, " n"],
    image_ids: Int[np.ndarray, " n"],
) -> float:
    vectors = normalize_vectors(vectors)
    similarities = np.where(image_ids[:, None] == image_ids, -np.inf, vectors @ vectors.T)
    return 100 * float((categories[similarities.argmax(axis=1)] == categories).mean())


def measure_retrieval(run: str, root: Path, split: str) -> dict[str, float]:
    loader = ModelLoader(run)
    encoder = SceneEncoder(loader.config, loader.encoder, loader.encoder_params)
    masking = ocd.Model(loader).resolve_masking()
    with redirect_stdout(None):
        coco = COCO(root / f"annotations/instances_{split}.json")
    vectors = defaultdict(list)
    categories = []
    image_ids = []
    for image_id, record in coco.imgs.items():
        image = read_image(root / split / record["file_name"])
        category_map = np.zeros((image.height, image.width), int)
        for annotation in coco.imgToAnns[image_id]:
            category_map[coco.annToMask(annotation) > 0] = annotation["category_id"]
        (pixels,), _ = load_pixels([image], masking.resolution)
        patches, (slots,) = encoder.encode_partitions(pixels, masking, 0, [masking.slots])
        for detected in detect_objects(encoder, image, masking, seed=0):
            counts = np.bincount(category_map[detected.mask])
            if detected.score < MIN_SCORE or counts[1:].max(initial=0) <= counts.sum() / 2:
                continue
            mask = Image.fromarray(detected.mask.astype(np.float32))
            coverage = np.asarray(mask.resize(patches.grid[::-1], Image.Resampling.BOX))
            vectors["embedding"].append(detected.embedding)
            vectors["pooled_features"].append(np.tensordot(coverage, patches.features, 2))
            vectors["slot"].append(slots.slots[np.tensordot(slots.attention, coverage).argmax()])
            categories.append(counts.argmax())
            image_ids.append(image_id)
    accuracies = {
        name: compute_accuracy(np.array(values), np.array(categories), np.array(image_ids))
        for name, values in vectors.items()
    }
    majority = 100 * np.bincount(categories).max() / len(categories)
    return {"objects": len(categories), "majority_class": float(majority), **accuracies}


def main(argv: list[str]) -> None:
    parser = make_parser("retrieval")
    parser.add_argument("run")
    parser.add_argument("coco", type=Path, help="COCO's directory")
    parser.add_argument("--split", default="val2017")
    args = parser.parse_args(argv)
    metrics = measure_retrieval(args.run, args.coco, args.split)
    print(json.dumps({name: round(value, 1) for name, value in metrics.items()}))
