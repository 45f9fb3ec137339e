"""Scores `track` beside three simpler ways to segment a video, on DAVIS or synthetic clips."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt8
from scipy.optimize import linear_sum_assignment

import ocd
from benchmarks.commands import make_parser
from benchmarks.moving_shapes import Clip, generate_clip
from ocd.data.images import read_image, read_mask
from ocd.data.transforms import apply_view, crop_mask_center
from ocd.evaluation.segmentation.protocol import Scores, average_over_images
from ocd.inference.objectness import normalize_vectors

CLIP_COUNT = 100
HELD_OUT_SEED = 1  # the tracker's settings were chosen on clips of seed 0
DAVIS_VOID = 255

Frames = UInt8[np.ndarray, "t s s 3"]
Labels = Int[np.ndarray, "h w"]


def label_frames(
    model: ocd.Model, frames: Frames, score_size: int
) -> Iterator[tuple[str, list[Labels]]]:
    """Yields the name of each method, and its labels at `score_size`."""

    def get_labels(scene: ocd.Scene) -> Labels:
        return replace(scene, size=(score_size, score_size)).labels

    scenes = list(model.encode(frames))
    independent = list(map(get_labels, scenes))
    yield "independent", independent

    matched = []
    previous_slots = scenes[0].slots
    for scene, labels in zip(scenes, independent, strict=True):
        similarities = normalize_vectors(scene.slots) @ normalize_vectors(previous_slots).T
        ids = linear_sum_assignment(similarities, maximize=True)[1]
        previous_slots = scene.slots[np.argsort(ids)]
        matched.append(ids[labels])
    yield "matched_by_cosine", matched

    continued = [scenes[0]]
    for frame in frames[1:]:
        continued.append(model.encode(frame, start=continued[-1]))
    yield "start", list(map(get_labels, continued))
    yield "track", list(map(get_labels, model.track(frames)))


def read_davis(root: Path, size: int, score_size: int) -> Iterator[Clip]:
    for name in (root / "ImageSets/2017/val.txt").read_text().split():
        images = sorted((root / "JPEGImages/480p" / name).glob("*.jpg"))
        masks = sorted((root / "Annotations/480p" / name).glob("*.png"))
        yield Clip(
            np.stack([apply_view(read_image(path), size) for path in images]),
            np.stack([crop_mask_center(read_mask(path), score_size) for path in masks]),
        )


def measure_tracking(
    model: ocd.Model, davis: Path | None = None, clip_count: int = CLIP_COUNT
) -> dict[str, Scores]:
    size = model.resolve_masking().resolution
    score_size = model.config.data.score_size
    rngs = (np.random.default_rng([HELD_OUT_SEED, index]) for index in range(clip_count))
    clips = read_davis(davis, size, score_size) if davis else (generate_clip(r, size) for r in rngs)
    scores: dict[str, list[Scores]] = {}
    for frames, instances in clips:
        void = instances == DAVIS_VOID
        for name, labels in label_frames(model, frames, instances.shape[-1]):
            clip_scores = ocd.metrics.video_segmentation(instances, np.stack(labels), void)
            scores.setdefault(name, []).append(clip_scores)
    return {name: average_over_images(values) for name, values in scores.items()}


def main(argv: list[str]) -> None:
    parser = make_parser("tracking")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--davis", type=Path, help="DAVIS's directory (default: synthetic clips)")
    args = parser.parse_args(argv)
    for run in args.runs:
        for name, scores in measure_tracking(ocd.load(run), args.davis).items():
            rounded = {key: round(value, 1) for key, value in scores.items()}
            print(json.dumps({"run": run, "method": name, **rounded}), flush=True)
