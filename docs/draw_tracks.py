"""Renders the animation of video.md: python docs/draw_tracks.py runs/demo"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))  # for benchmarks/, which is not installed

import ocd
from benchmarks.commands.tracking import HELD_OUT_SEED
from benchmarks.moving_shapes import generate_clip
from ocd.visualization.track_overlay import render_track_overlay

CLIP_COUNT = 4
SIZE = 160
FRAME_MILLISECONDS = 160


def render_clip(model: ocd.Model, index: int) -> np.ndarray:
    """Returns the frames of a clip, each above its tracks, with a white margin."""
    frames, _ = generate_clip(np.random.default_rng([HELD_OUT_SEED, index]), SIZE)
    panels = []
    for frame, scene in zip(frames, model.track(frames), strict=True):
        panels.append([frame, render_track_overlay(Image.fromarray(frame), scene.labels)])
    padded = np.pad(np.array(panels), [(0, 0), (0, 0), (2, 2), (2, 2), (0, 0)], constant_values=255)
    return np.concatenate([padded[:, 0], padded[:, 1]], axis=1)


if __name__ == "__main__":
    model = ocd.load(sys.argv[1])
    grid = np.concatenate([render_clip(model, index) for index in range(CLIP_COUNT)], axis=2)
    first, *others = map(Image.fromarray, grid)
    path = Path(__file__).with_name("tracks.gif")
    first.save(path, append_images=others, save_all=True, duration=FRAME_MILLISECONDS, loop=0)
