"""Measures how often `slots="auto"` finds the object count of held-out synthetic scenes."""

import json

import numpy as np

import ocd
from benchmarks.commands import make_parser
from ocd.data.sources import synthetic


def measure_counting(run: str) -> dict[str, float]:
    model = ocd.load(run)
    data = model.config.data
    scenes = [synthetic.generate_scene("val", data.size, index) for index in range(data.val_scenes)]
    present = model.encode([scene.image for scene in scenes], slots="auto").present
    predicted_counts = present.sum(axis=1) - 1  # one slot is the background
    errors = predicted_counts - np.array([len(scene.shapes) for scene in scenes])
    metrics = {"correct": 100 * (errors == 0).mean(), "too_few": 100 * (errors < 0).mean()}
    for name, slots in [("fixed", None), ("auto", "auto")]:
        scores = model.evaluate(slots=slots)
        metrics |= {f"{key}_{name}": scores[key] for key in ("fg_ari", "mbo_instance")}
    return {name: round(float(value), 1) for name, value in metrics.items()}


def main(argv: list[str]) -> None:
    parser = make_parser("counting")
    parser.add_argument("runs", nargs="+", help="runs of demo")
    for run in parser.parse_args(argv).runs:
        print(json.dumps(measure_counting(run)), flush=True)
