"""Fused attention kernels for accelerators, which never materialize the n x m weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

SPLASH_LANE_COUNT = 128  # splash takes lengths in multiples of this
SPLASH_BLOCK_SIZES = (512, 384, 256, 128)
MAX_UNFUSED_KEYS = 64  # up to this count, the weights are no larger than the queries
MAX_CUDNN_HEAD_SIZE = 128  # before Hopper

Queries = Float[Array, "b n h d"]
Keys = Float[Array, "b m h d"]


def is_supported(implementation: str, q: Queries, key_count: int) -> bool:
    if implementation == "cudnn":
        return (
            key_count > MAX_UNFUSED_KEYS
            and q.dtype.itemsize == 2
            and q.shape[-1] <= MAX_CUDNN_HEAD_SIZE
        )
    return implementation != "xla" and key_count > SPLASH_LANE_COUNT


def compute_fused_attention(
    implementation: str, q: Queries, k: Keys, v: Keys, key_mask: Bool[Array, "b m"] | None
) -> Queries:
    if implementation == "cudnn":
        return _map_over_devices(_run_cudnn)(q, k, v, key_mask)
    key_mask = jnp.ones(k.shape[:2], bool) if key_mask is None else key_mask
    return _map_over_devices(partial(_run_splash, implementation == "splash_interpreted"))(
        q, k, v, key_mask
    )


def _map_over_devices(kernel: Callable[..., Queries]) -> Callable[..., Queries]:
    """Returns `kernel` mapped over batch shards, because XLA cannot partition a custom kernel."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return kernel
    batch_spec = PartitionSpec(mesh.axis_names)
    return jax.shard_map(kernel, in_specs=batch_spec, out_specs=batch_spec, check_vma=False)


def _pad_to_multiple(x: Array, axis: int, multiple: int) -> Array:
    widths = [(0, -length % multiple if i == axis else 0) for i, length in enumerate(x.shape)]
    return jnp.pad(x, widths)


def _run_cudnn(q: Queries, k: Keys, v: Keys, key_mask: Bool[Array, "b m"] | None) -> Queries:
    head_size = q.shape[-1]
    lengths = None
    if key_mask is not None:  # key order is irrelevant, and cuDNN skips keys past a length
        order = jnp.argsort(~key_mask)[..., None, None]
        k, v = (jnp.where(key_mask[..., None, None], x, 0) for x in (k, v))
        k, v = (jnp.take_along_axis(x, order, axis=1) for x in (k, v))
        lengths = key_mask.sum(axis=1, dtype=jnp.int32)
    q, k, v = (_pad_to_multiple(x, 3, 8) for x in (q, k, v))
    y = jax.nn.dot_product_attention(
        q, k, v, scale=head_size**-0.5, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return y[..., :head_size]


def _run_splash(
    interpret: bool, q: Queries, k: Keys, v: Keys, key_mask: Bool[Array, "b m"]
) -> Queries:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    _, length, heads, head_size = q.shape
    q, k, v = (
        _pad_to_multiple(x, 1, SPLASH_LANE_COUNT).swapaxes(1, 2)
        for x in (q * head_size**-0.5, k, v)
    )
    query_block_size, key_block_size = (
        next(n for n in SPLASH_BLOCK_SIZES if x.shape[2] % n == 0) for x in (q, k)
    )
    block_sizes: Any = dict.fromkeys(("block_q", "block_q_dkv", "block_q_dq"), query_block_size)
    block_sizes |= dict.fromkeys(("block_kv", "block_kv_dkv", "block_kv_dq"), key_block_size)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.FullMask((q.shape[2], k.shape[2]))] * heads),
        block_sizes=splash.BlockSizes(**block_sizes),
        interpret=interpret,
    )
    # A query attends to the keys of its segment, 1. Padding and masked keys are in segment 0.
    key_segments = _pad_to_multiple(key_mask.astype(jnp.int32), 1, SPLASH_LANE_COUNT)
    segments = splash.SegmentIds(jnp.ones((len(q), q.shape[2]), jnp.int32), key_segments)
    return jax.vmap(kernel)(q, k, v, segments).swapaxes(1, 2)[:, :length]
