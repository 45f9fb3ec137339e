"""Attention over many keys without a fused kernel: one head and one block of queries at a time.

Neither pass materializes the n x m weights. As in FlashAttention (Dao et al., 2022), the backward
pass recomputes each block's weights from its logits and their saved log-sum-exp. The loops do not
iterate over the batch axis, which is sharded over devices. Operands are transposed before the
loops, and the logits are laid out as m x n: on a CPU, such products are two to four times as fast.
"""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float

BLOCK_SIZE = 2**19  # attention weights per image and block, sized for a CPU's cache

Queries = Float[Array, "block b d n"]
Keys = Float[Array, "b m d"]
KeyMask = Bool[Array, "b m"] | None

_matmul_float32 = partial(jnp.matmul, preferred_element_type=jnp.float32)


def compute_blocked_attention(
    q: Float[Array, "b n h d"],
    k: Float[Array, "b m h d"],
    v: Float[Array, "b m h d"],
    key_mask: KeyMask,
) -> Float[Array, "b n h d"]:
    _, length, _, head_size = q.shape
    block_count = min(-(-length * k.shape[1] // BLOCK_SIZE), length)
    q = jnp.pad(q * head_size**-0.5, ((0, 0), (0, -length % block_count), (0, 0), (0, 0)))
    q = rearrange(q, "b (i n) h d -> h i b d n", i=block_count)
    k, v = (rearrange(x, "b m h d -> h b m d") for x in (k, v))
    y = jax.lax.map(lambda qkv: _attend_head(*qkv, key_mask), (q, k, v))
    return rearrange(y, "h i b d n -> b (i n) h d")[:, :length]


def _compute_logits(k: Keys, q: Float[Array, "b d n"], key_mask: KeyMask) -> Float[Array, "b m n"]:
    logits = _matmul_float32(k, q)
    return logits if key_mask is None else jnp.where(key_mask[..., None], logits, -jnp.inf)


@jax.custom_vjp
def _attend_head(queries: Queries, k: Keys, v: Keys, key_mask: KeyMask) -> Queries:
    return _attend_head_forward(queries, k, v, key_mask)[0]


def _attend_head_forward(
    queries: Queries, k: Keys, v: Keys, key_mask: KeyMask
) -> tuple[Queries, tuple]:
    def process_block(q: Array) -> tuple[Array, Array]:
        logits = _compute_logits(k, q, key_mask)
        max_logit = logits.max(axis=1, keepdims=True)
        weights = jnp.exp(logits - max_logit)
        y, total = jnp.split(_matmul_float32(v_t, weights.astype(v.dtype)), [v.shape[-1]], axis=1)
        return (y / total).astype(v.dtype), max_logit + jnp.log(total)

    # With a row of ones, the product also sums the weights.
    v_t = jnp.pad(v.mT, ((0, 0), (0, 1), (0, 0)), constant_values=1)
    y, log_total = jax.lax.map(process_block, queries)
    return y, (queries, k, v, key_mask, y, log_total)


def _attend_head_backward(residuals: tuple, d_y: Queries) -> tuple[Queries, Keys, Keys, None]:
    queries, k, v, key_mask, y, log_total = residuals

    def process_block(sums: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[tuple, Array]:
        q, q_t, d_y, d_y_t, log_total, mean = block
        weights = jnp.exp(_compute_logits(k, q, key_mask) - log_total)
        d_logits = (weights * (_matmul_float32(v, d_y) - mean)).astype(q.dtype)
        d_k = sums[0] + _matmul_float32(d_logits, q_t)
        d_v = sums[1] + _matmul_float32(weights.astype(v.dtype), d_y_t)
        return (d_k, d_v), k_t @ d_logits

    mean = (d_y.astype(jnp.float32) * y).sum(axis=2, keepdims=True)  # of the weights' gradient
    k_t = k.mT
    zeros = jnp.zeros_like(k, jnp.float32)
    blocks = queries, queries.mT, d_y, d_y.mT, log_total, mean
    (d_k, d_v), d_q = jax.lax.scan(process_block, (zeros, zeros), blocks)
    return d_q, d_k.astype(k.dtype), d_v.astype(v.dtype), None


_attend_head.defvjp(_attend_head_forward, _attend_head_backward)
