"""Encodes image files in batches of one shape, while threads decode the following ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from ocd.data.loader import THREAD_COUNT
from ocd.data.prefetch import map_with_prefetch
from ocd.errors import UserError
from ocd.inference.scene_encoder import SceneEncoder, build_scene, load_pixels
from ocd.masks.options import MaskOptions
from ocd.scene import Scene


class _Input(NamedTuple):
    path: Path
    pixels: UInt8[np.ndarray, "h w 3"]  # at the model's resolution
    size: tuple[int, int]  # the image's own height and width


def encode_files(
    encoder: SceneEncoder, paths: Iterable[Path], masking: MaskOptions, seed: int, errors: list[str]
) -> Iterator[tuple[Path, Scene]]:
    """Yields each readable file's scene, and appends the error of each other to `errors`.

    The order differs from that of `paths`, as a file waits until the batch of its shape is full.
    """

    def load_input(path: Path) -> _Input | UserError:
        try:
            (pixels,), size = load_pixels([path], masking.resolution)
        except UserError as error:
            return error
        return _Input(path, pixels, size)

    def iterate_batches() -> Iterator[list[_Input]]:
        batches_by_shape: dict[tuple[int, ...], list[_Input]] = defaultdict(list)
        for result in skip_errors(map_with_prefetch(load_input, paths, THREAD_COUNT), errors):
            batch = batches_by_shape[result.pixels.shape]
            batch.append(result)
            if len(batch) == encoder.get_batch_size(result.pixels, masking):
                yield batches_by_shape.pop(result.pixels.shape)
        yield from batches_by_shape.values()

    def encode_inputs(batch: list[_Input]) -> list[tuple[Path, Scene]]:
        outputs = encoder.encode_pixels(np.stack([item.pixels for item in batch]), masking, seed)
        return [
            (item.path, build_scene(arrays, item.size, masking))
            for item, arrays in zip(batch, outputs, strict=True)
        ]

    for pairs in map_with_prefetch(encode_inputs, iterate_batches(), THREAD_COUNT):
        yield from pairs


def skip_errors[T](results: Iterable[T | UserError], errors: list[str]) -> Iterator[T]:
    """Yields the results that are not errors, and appends the others' messages to `errors`."""
    for result in results:
        if isinstance(result, UserError):
            errors.append(str(result))
        else:
            yield result
