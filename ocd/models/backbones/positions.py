"""A ViT's position information: a resized table, or DINOv3's rotary embedding."""

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float


def make_bicubic_matrix(old: int, new: int, offset: float) -> Float[np.ndarray, "new old"]:
    """Returns the matrix of PyTorch's bicubic resize of one axis, at scale (new + offset) / old.

    `jax.image.resize` uses a different cubic kernel (a = -0.5).
    """
    a = -0.75
    source = (np.arange(new)[:, None] + 0.5) * old / (new + offset) - 0.5
    taps = np.floor(source).astype(int) + np.arange(-1, 3)
    d = np.abs(source - taps)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, (((d - 5) * d + 8) * d - 4) * a)
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix


def resize_positions(
    table: Float[Array, "s s d"], grid_height: int, grid_width: int, offset: float
) -> Float[Array, "h w d"]:
    table_size = table.shape[0]
    if (grid_height, grid_width) == (table_size, table_size):
        return table
    y_matrix = make_bicubic_matrix(table_size, grid_height, offset)
    x_matrix = make_bicubic_matrix(table_size, grid_width, offset)
    return jnp.einsum("hy,wx,yxd->hwd", y_matrix, x_matrix, table, precision="highest")


def compute_rotary_angles(
    grid_height: int, grid_width: int, head_size: int, theta: float
) -> Float[np.ndarray, "n d/2"]:
    """Returns each patch's angles, from the y and x of its center in [-1, 1]."""
    y, x = (np.indices((grid_height, grid_width)) + 0.5).reshape(2, -1, 1)
    frequencies = 2 * np.pi * theta ** -np.arange(0, 1, 4 / head_size)
    coordinates = 2 * y / grid_height - 1, 2 * x / grid_width - 1
    return np.concatenate([c * frequencies for c in coordinates], axis=-1).astype(np.float32)


def apply_rotary_embedding(
    x: Float[Array, "b n width"], angles: Float[Array, "n d/2"]
) -> Float[Array, "b n width"]:
    """Rotates the channel pairs (i, i + d/2) of each head of size d."""
    first, second = rearrange(x, "b n (h two i) -> two b n h i", two=2, i=angles.shape[-1])
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    rotated = jnp.stack([first * cos - second * sin, second * cos + first * sin])
    return rearrange(rotated, "two b n h i -> b n (h two i)").astype(x.dtype)
