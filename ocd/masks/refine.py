"""Edge-aware upsampling of soft masks, after Araslanov and Roth (2020).

Each iteration replaces a pixel's mask by the mean over its neighbors, weighted by color similarity,
so that mask borders move to the image's edges.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from PIL import Image

from ocd.runtime.padding import split_into_padded_batches

UPSAMPLING_FACTOR = 4  # upsampling factor of the masks, limited by the image's size
ITERATION_COUNT = 10
MAX_DILATION = 4
NEIGHBOR_OFFSETS = [
    (d * i, d * j) for d in (1, 2, MAX_DILATION) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j
]
TEMPERATURE = 0.2  # relative to a pixel's mean color difference from its neighbors
NOISE_FLOOR = 0.25  # in 8-bit levels; differences well below this are not edges
CHUNK_SIZE = 8  # masks that `refine_masks` refines at a time, so that one program serves any count


def get_refined_size(grid: tuple[int, ...], image_size: tuple[int, ...]) -> tuple[int, int]:
    height, width = np.minimum(UPSAMPLING_FACTOR * np.array(grid), image_size).tolist()
    return height, width


@jax.jit
def compute_refined_masks(
    coarse_masks: Float[Array, "k h w"], image: UInt8[Array, "H W 3"]
) -> Float[Array, "k y x"]:
    size = get_refined_size(coarse_masks.shape[1:], image.shape[:2])
    colors = downsample_image(image, size)
    differences = jnp.stack([abs(other - colors).mean(axis=0) for other in _get_neighbors(colors)])
    scale = TEMPERATURE * (differences.mean(axis=0) + NOISE_FLOOR)
    weights = jax.nn.softmax(-differences / scale, axis=0)

    def average_neighbors(_: int, masks: Float[Array, "k y x"]) -> Float[Array, "k y x"]:
        first, *others = (weights[i] * other for i, other in enumerate(_get_neighbors(masks)))
        return sum(others, start=first)

    masks = jax.image.resize(coarse_masks, (len(coarse_masks), *size), "linear", antialias=False)
    return jax.lax.fori_loop(0, ITERATION_COUNT, average_neighbors, masks)


def refine_masks(
    coarse_masks: Float[np.ndarray, "k h w"], image: UInt8[np.ndarray, "H W 3"]
) -> Float[np.ndarray, "k y x"]:
    """Refines any number of masks that are on the host."""
    chunks = split_into_padded_batches(coarse_masks, CHUNK_SIZE)
    return np.concatenate(
        [np.asarray(compute_refined_masks(chunk, image))[:count] for chunk, count in chunks]
    )


def downsample_image(image: UInt8[Array, "H W 3"], size: tuple[int, int]) -> Float[Array, "3 y x"]:
    """Applies Pillow's box filter on the device, with its rounding after each axis."""
    planes = image.transpose(2, 0, 1).astype(jnp.float32)
    for count in size[::-1]:  # the width first, and then the height of the transposed planes
        length = planes.shape[-1]
        identity = Image.fromarray(np.eye(length, dtype=np.float32))
        membership = np.asarray(identity.resize((count, length), Image.Resampling.BOX)) > 0
        sums = jnp.matmul(planes, membership.astype(np.float32), precision="float32")
        planes = jnp.floor(sums / membership.sum(axis=0) + 0.5).mT
    return planes


def _get_neighbors(planes: Float[Array, "c y x"]) -> list[Float[Array, "c y x"]]:
    _, height, width = planes.shape
    padded = jnp.pad(planes, [(0, 0), *2 * [(MAX_DILATION, MAX_DILATION)]], "edge")
    # Otherwise XLA repeats the padding for each neighbor.
    padded = jax.lax.optimization_barrier(padded)
    return [
        jax.lax.slice(padded, (0, y, x), (len(planes), y + height, x + width))
        for y, x in (MAX_DILATION + np.array(NEIGHBOR_OFFSETS)).tolist()
    ]
