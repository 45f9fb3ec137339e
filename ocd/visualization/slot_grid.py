"""An image grid like CODiT's Figure 3 and CODA's Figure 7."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw

from ocd.inference.generator import GenerationRequest, Generator
from ocd.scene import Scene

TILE = 128
GAP = 4
CAPTION = 16


def resize_to_tile(image: Image.Image) -> Image.Image:
    """Scales the long side of `image` to `TILE`. A tile is returned unchanged."""
    scale = TILE / max(image.size)
    width, height = (max(round(length * scale), 1) for length in image.size)
    resampling = Image.Resampling.NEAREST if image.width < width else Image.Resampling.BICUBIC
    return image.resize((width, height), resampling)


def render_slot_grid(
    image: Image.Image, scene: Scene, reconstruction: Image.Image, slots: list[Image.Image]
) -> Image.Image:
    """Renders the image and its masked regions above the reconstruction and the slots' images."""
    image_tile = resize_to_tile(image)
    size, height = image_tile.size, image_tile.height
    masks = replace(scene, size=size[::-1]).masks
    columns = [("image", image_tile, "reconstruction", reconstruction)]
    for index, (mask, tile) in enumerate(zip(masks, slots, strict=True)):
        opacity = Image.fromarray((mask.clip(0, 1) * 255).round().astype(np.uint8))
        masked_image = Image.composite(image_tile, Image.new("RGB", size, "gainsboro"), opacity)
        columns.append((f"mask {index}", masked_image, f"slot {index} alone", tile))

    row_height = CAPTION + height + GAP
    grid = Image.new("RGB", (len(columns) * (TILE + GAP) + GAP, 2 * row_height), "white")
    canvas = ImageDraw.Draw(grid)
    for column, (upper_caption, upper, lower_caption, lower) in enumerate(columns):
        left = GAP + column * (TILE + GAP)
        for top, caption, tile in [(0, upper_caption, upper), (row_height, lower_caption, lower)]:
            canvas.text((left, top + 3), caption, "black")
            grid.paste(resize_to_tile(tile), (left, top + CAPTION))
    return grid


def generate_slot_grid(
    generator: Generator, image: Image.Image, scene: Scene, seed: int
) -> Image.Image:
    (reconstruction,) = generator.generate_images([GenerationRequest(scene, seed)])
    return render_slot_grid(
        image, scene, reconstruction, list(generator.generate_slot_images(scene, seed))
    )
