"""Synthetic clips: the shapes of `ocd.data.scenes`, which move, cross, enter and leave."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from ocd.data.scenes import COLOURS, draw_scene

FRAME_COUNT = 24
SPEED_RANGE = (0.015, 0.05)  # as a fraction of the image's size, per frame
MAX_SPIN = 0.1  # in radians per frame


class Clip(NamedTuple):
    frames: UInt8[np.ndarray, "t s s 3"]
    instances: UInt8[np.ndarray, "t s s"]  # 0 is the background, and ids persist


def generate_clip(rng: np.random.Generator, size: int, frame_count: int = FRAME_COUNT) -> Clip:
    """Returns a clip whose middle frame is a random scene. Each shape moves in a straight line."""
    scene = draw_scene(rng, size)
    frames = np.repeat(scene.background[None], frame_count, axis=0)
    instances = np.zeros(frames.shape[:3], np.uint8)
    for instance_id, shape in enumerate(scene.shapes, start=1):
        angle = rng.uniform(0, 2 * np.pi)
        velocity = rng.uniform(*SPEED_RANGE) * np.array([np.sin(angle), np.cos(angle)])
        spin = rng.uniform(-MAX_SPIN, MAX_SPIN)
        for index in range(frame_count):
            time = index - frame_count // 2
            y, x = shape.position + time * velocity
            moved = replace(shape, position=(y, x), rotation=shape.rotation + time * spin)
            covered = moved.compute_mask(size)
            frames[index][covered] = list(COLOURS.values())[shape.colour]
            instances[index][covered] = instance_id
    return Clip(frames, instances)
