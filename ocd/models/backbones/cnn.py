"""A small backbone that is trained with the rest, for small images."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def init_center_only_kernel(
    key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32
) -> Array:
    """Returns a kernel that is zero off its center. With random taps, slots converge on edges."""
    center = nn.initializers.he_uniform()(key, (1, 1, *shape[2:]), dtype)
    padding = (shape[0] - 1) // 2, shape[0] // 2
    return jnp.pad(center, [padding, padding, (0, 0), (0, 0)])


class SmallCNN(nn.Module):
    """Maps images in [-1, 1] to one feature vector per pixel, always in float32."""

    has_pytorch_port = True

    width: int
    kernels: tuple[int, ...]  # one size for each layer

    @staticmethod
    def read_config(section: Mapping[str, Any]) -> dict[str, Any]:
        return {"width": section["width"], "kernels": tuple(section["kernels"])}

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> Float[Array, "b h w d"]:
        x = images
        for index, size in enumerate(self.kernels):
            conv = nn.Conv(
                self.width, (size, size), kernel_init=init_center_only_kernel, name=f"conv_{index}"
            )
            x = conv(nn.relu(x) if index else x)
        return x
