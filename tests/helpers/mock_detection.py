"""A mock model whose objects are known: one for each color channel that an image uses."""

import json
from types import SimpleNamespace

import numpy as np
from PIL import Image

from ocd.cli import detect, main
from ocd.data.images import to_image
from ocd.inference.detected_object import DetectedObject

CHANNEL_SCORES = 0.9, 0.6, 0.3  # of the red, the green and the blue object
RED, GREEN, BLUE, YELLOW = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)
HEIGHT, WIDTH = 40, 60


class MockModel:
    """An object's mask is where a channel exceeds 200, and its embedding is its mean color."""

    run, step, config = None, 0, SimpleNamespace(precision="float32")

    def __init__(self, fingerprint="mock"):
        self.fingerprint = fingerprint
        self.calls = []

    def resolve_masking(self, **options):
        pass

    def detect(self, image, **options):
        self.calls.append(options)
        pixels, objects = np.asarray(to_image(image)), []
        for channel, score in enumerate(CHANNEL_SCORES):
            if (mask := pixels[..., channel] > 200).any():
                left, top, right, bottom = Image.fromarray(mask).getbbox()
                color = pixels[mask].mean(axis=0)
                box, box_mask = (
                    (left, top, right - left, bottom - top),
                    mask[top:bottom, left:right],
                )
                embedding = color / np.linalg.norm(color)
                objects.append(DetectedObject(box, box_mask, score, embedding, mask.shape))
        return objects


def write_image(path, *rectangles, **options):
    """Writes a black image with rectangles, each a color and a box as x, y, width and height."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for color, (x, y, width, height) in rectangles:
        pixels[y : y + height, x : x + width] = color
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def run_detect(monkeypatch, *arguments, model=None):
    """Runs `ocd detect` with a mock model, and returns its exit status."""
    monkeypatch.setattr(detect, "load_model", lambda args: model or MockModel())
    return main(["detect", "model", *map(str, arguments)])


def read_annotations(directory):
    return json.loads((directory / "annotations.json").read_bytes())
