"""Layers with PyTorch's initialization and numerics, where Flax's defaults differ."""

from contextlib import nullcontext
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def apply_params(network: nn.Module, params: dict[str, Any], *inputs: Any, **options: Any) -> Any:
    return apply_variables(network, {"params": params}, *inputs, **options)


def apply_variables(network: nn.Module, variables: Any, *inputs: Any, **options: Any) -> Any:
    """Calls `network.apply`, with true float32 products if `network.dtype` is float32.

    By default, a GPU rounds float32 operands to TF32, and a TPU rounds them to bfloat16.
    """
    is_float32 = getattr(network, "dtype", jnp.float32) == jnp.float32
    with jax.default_matmul_precision("float32") if is_float32 else nullcontext():
        return network.apply(variables, *inputs, **options)


def get_frozen_dtype(path: Any, dtype: DTypeLike) -> DTypeLike:
    """Returns `dtype` for kernels, and float32 for the rest, which is small and rounds badly."""
    return dtype if path[-1].key == "kernel" else np.float32


def cast_frozen_params(params: dict[str, Any], dtype: DTypeLike) -> dict[str, Any]:
    def cast_leaf(path: Any, x: Array) -> Array:
        # A kernel may be a transposed view, which `device_put` copies faster than NumPy does.
        return jax.device_put(np.asarray(x).astype(get_frozen_dtype(path, dtype), copy=False))

    return jax.tree.map_with_path(cast_leaf, params)


def broadcast_like(x: Array, reference: Array) -> Array:
    """Broadcasts `x` to `reference`'s shape and dtype, with the gradient summed in float32."""
    return jnp.broadcast_to(x.astype(jnp.float32), reference.shape).astype(reference.dtype)


def make_uniform_initializer(bound: float) -> Initializer:
    def sample_uniform(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return sample_uniform  # type: ignore[return-value]


class Linear(nn.Module):
    """`torch.nn.Linear`: weights and biases are initialized uniformly in ±1/√fan_in."""

    features: int
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None
    bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*b i"]) -> Float[Array, "*b o"]:
        fan_in = x.shape[-1]
        default = make_uniform_initializer(fan_in**-0.5)
        kernel = self.param("kernel", self.kernel_init or default, (fan_in, self.features))
        # As one matrix: XLA's CPU backend is slower on products with several leading axes.
        y = x.reshape(-1, fan_in).astype(self.dtype) @ kernel.astype(self.dtype)
        if self.bias:
            y += broadcast_like(self.param("bias", self.bias_init or default, (self.features,)), y)
        return y.reshape(*x.shape[:-1], self.features)


class Conv(nn.Module):
    """`torch.nn.Conv2d`, with the channels last."""

    features: int
    size: int
    dtype: DTypeLike = jnp.float32
    stride: int = 1
    padding: tuple[int, int] | None = None  # before and after; by default, half the kernel

    @nn.compact
    def __call__(self, x: Float[Array, "b h w i"]) -> Float[Array, "b H W o"]:
        size = self.size
        in_channels = x.shape[-1]
        init = make_uniform_initializer((size**2 * in_channels) ** -0.5)
        kernel = self.param("kernel", init, (size, size, in_channels, self.features))
        y = self.apply_convolution(x.astype(self.dtype), kernel)
        return y + broadcast_like(self.param("bias", init, (self.features,)), y)

    def apply_convolution(self, x: Array, kernel: Array) -> Array:
        if self.size == self.stride == 1:
            return x @ kernel[0, 0].astype(x.dtype)
        return _apply_convolution(
            x, kernel, [self.padding or (self.size // 2,) * 2] * 2, self.stride
        )


class DoublingConv(Conv):
    """Nearest-neighbor 2x upsampling and a 3 x 3 convolution, in 4/9 of the arithmetic.

    Each of the four output phases reads only 2 x 2 distinct input pixels, so the taps on each pixel
    are summed.
    """

    def apply_convolution(self, x: Array, kernel: Array) -> Array:
        def sum_taps(kernel: Array, axis: int, phase: int) -> Array:
            parts = jnp.split(kernel, [1 + phase], axis)
            return jnp.stack([part.sum(axis) for part in parts], axis)

        phases = [
            _apply_convolution(
                x,
                sum_taps(sum_taps(kernel.astype(jnp.float32), 0, i), 1, j),
                [(1 - i, i), (1 - j, j)],
            )
            for i in range(2)
            for j in range(2)
        ]
        return rearrange(phases, "(i j) b h w c -> b (h i) (w j) c", i=2)


def _apply_convolution(x: Array, kernel: Array, padding: Any, stride: int = 1) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel.astype(x.dtype), (stride, stride), padding, dimension_numbers=layout
    )


class GroupNorm(nn.Module):
    """`torch.nn.GroupNorm`, with the channels last and its statistics in float32."""

    groups: int
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        batch_size, _, _, channels = x.shape

        def compute_group_mean(values: Float[Array, "b h w c"]) -> Float[Array, "b 1 1 c"]:
            # Over the positions first, so that the large array keeps its layout.
            means = values.mean(axis=(1, 2)).reshape(batch_size, self.groups, -1).mean(axis=-1)
            return means.repeat(channels // self.groups, axis=-1)[:, None, None]

        y = x.astype(jnp.float32)
        if x.dtype == y.dtype:  # only then can the mean of squares lose digits that x has
            y -= jax.lax.stop_gradient(compute_group_mean(y))
        # Both means come from one pass over x, and so do both sums of the gradient.
        mean, mean_square = compute_group_mean(y), compute_group_mean(y**2)
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        gain = scale * jax.lax.rsqrt(jnp.maximum(mean_square - mean**2, 0) + self.epsilon)
        return (y * gain + (bias - mean * gain)).astype(x.dtype)


def make_layer_norm(
    name: str | None = None,
    dtype: DTypeLike = jnp.float32,
    epsilon: float = 1e-5,
    affine: bool = True,
) -> nn.LayerNorm:
    return nn.LayerNorm(
        epsilon, dtype, use_scale=affine, use_bias=affine, use_fast_variance=False, name=name
    )


def apply_gelu(x: Array) -> Array:
    """Returns the exact GELU, by erf as in PyTorch. JAX's uses erfc, which is slower."""
    y = x.astype(jnp.float32)
    return (y / 2 * (1 + jax.lax.erf(y * 0.5**0.5))).astype(x.dtype)


def compute_sinusoids(x: Array, size: int, period: float = 10_000) -> Float[Array, "*b size"]:
    angles = x[..., None] * period ** -(np.arange(size // 2, dtype=np.float32) / (size // 2))
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
