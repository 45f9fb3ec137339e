"""Synthetic scenes: two to five coloured shapes, which may touch, overlap and share a colour."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, UInt8

SHAPES = ("circle", "square", "triangle")
COLOURS = {
    "red": (230, 50, 50),
    "orange": (245, 150, 40),
    "yellow": (240, 230, 70),
    "green": (60, 200, 80),
    "cyan": (70, 215, 225),
    "blue": (60, 100, 245),
    "magenta": (220, 80, 220),
    "white": (240, 240, 240),
}
MIN_VISIBLE_FRACTION = 0.7  # of each shape's area


@dataclass(frozen=True)
class Shape:
    kind: int
    colour: int
    position: tuple[float, float]  # y and x, in [0, 1]
    radius: float  # of the circle of the same area
    rotation: float

    @property
    def edges(self) -> int:
        return {"circle": 0, "square": 4, "triangle": 3}[SHAPES[self.kind]]

    @property
    def orientation(self) -> tuple[float, float]:
        """The cosine and sine of as much of the rotation as shows, given the shape's symmetry."""
        angle = self.edges * self.rotation
        return (np.cos(angle), np.sin(angle)) if self.edges else (0, 0)

    def compute_mask(self, size: int) -> Bool[np.ndarray, "size size"]:
        axis = (np.arange(size, dtype=np.float32) + 0.5) / size
        y, x = axis[:, None] - self.position[0], axis - self.position[1]
        if not (edges := self.edges):
            return x**2 + y**2 <= self.radius**2
        apothem = self.radius * np.sqrt(np.pi / (edges * np.tan(np.pi / edges)))
        normals = self.rotation + 2 * np.pi * np.arange(edges) / edges
        return np.all([x * np.cos(a) + y * np.sin(a) <= apothem for a in normals], axis=0)


@dataclass(frozen=True)
class SyntheticScene:
    image: UInt8[np.ndarray, "s s 3"]
    instances: UInt8[np.ndarray, "s s"]  # 0 is the background, i + 1 is shapes[i]
    shapes: list[Shape]
    background: UInt8[np.ndarray, "s s 3"]  # the image with no shapes


def draw_scene(rng: np.random.Generator, size: int) -> SyntheticScene:
    """Generates a random scene, without antialiasing, so that its mask is exact for every pixel.

    Args:
        rng: The random number generator for the shapes and the background.
        size: The image's height and width in pixels.

    Example:
        image = draw_scene(np.random.default_rng(0), 64).image
    """
    background = _sample_gradient(rng, size).round().astype(np.uint8)
    canvas = background.copy()
    instances = np.zeros((size, size), np.uint8)
    shapes: list[Shape] = []
    areas: list[int] = []
    count = rng.integers(2, 6)
    while len(shapes) < count:
        shape = _sample_shape(rng)
        covered = shape.compute_mask(size)
        visible_areas = np.bincount(instances[~covered], minlength=len(shapes) + 1)[1:]
        if np.all(visible_areas >= MIN_VISIBLE_FRACTION * np.array(areas)):
            shapes.append(shape)
            areas.append(covered.sum())
            instances[covered] = len(shapes)
            canvas[covered] = list(COLOURS.values())[shape.colour]
    return SyntheticScene(canvas, instances, shapes, background)


def _sample_shape(rng: np.random.Generator) -> Shape:
    y, x = rng.uniform(0.15, 0.85, 2).tolist()
    return Shape(
        kind=int(rng.integers(len(SHAPES))),
        colour=int(rng.integers(len(COLOURS))),
        position=(y, x),
        radius=rng.uniform(0.1, 0.17),
        rotation=rng.uniform(0, 2 * np.pi),
    )


def _sample_gradient(rng: np.random.Generator, size: int) -> Float[np.ndarray, "size size 3"]:
    """Returns a linear gradient between two dark colours along a random direction."""
    start_color, end_color = rng.uniform(10, 110, (2, 3))
    angle = rng.uniform(0, 2 * np.pi)
    axis = np.linspace(-0.35, 0.35, size)
    blend = 0.5 + axis[:, None] * np.sin(angle) + axis * np.cos(angle)
    return (start_color + blend[..., None] * (end_color - start_color)).astype(np.float32)
