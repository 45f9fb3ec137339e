"""The attention function that every transformer here uses."""

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float

from ocd.models.attention.blocked import compute_blocked_attention
from ocd.models.attention.fused import compute_fused_attention, is_supported

MAX_UNBLOCKED_KEYS = 512  # with more keys, the weights are computed in blocks


def compute_attention(
    query: Float[Array, "b n d"],
    key: Float[Array, "b m d"],
    value: Float[Array, "b m d"],
    heads: int,
    key_mask: Bool[Array, "b m"] | None = None,
    causal: bool = False,
    implementation: str = "xla",
    max_unblocked_keys: int = 0,
) -> Float[Array, "b n d"]:
    """Returns multi-head scaled dot-product attention, with the softmax in float32.

    `implementation` is xla, cudnn or splash. XLA's is also used for inputs that the fused kernel
    does not support. Keys where `key_mask` is False are ignored. `max_unblocked_keys` raises
    `MAX_UNBLOCKED_KEYS`, for a caller that has the memory for the weights.
    """
    q, k, v = (rearrange(x, "b n (h d) -> b n h d", h=heads) for x in (query, key, value))
    if not causal and is_supported(implementation, q, key.shape[1]):
        y = compute_fused_attention(implementation, q, k, v, key_mask)
    elif not causal and key.shape[1] > MAX_UNBLOCKED_KEYS:
        if key_mask is None and key.shape[1] <= max_unblocked_keys:
            y = _compute_long_attention(q, k, v)
        else:
            y = compute_blocked_attention(q, k, v, key_mask)
    else:
        mask = None if key_mask is None else key_mask[:, None, None]
        if causal:
            mask = jnp.tri(q.shape[1], dtype=bool) & (True if mask is None else mask)
        y = (_compute_head_weights(q, k, mask).astype(v.dtype) @ v.swapaxes(1, 2)).swapaxes(1, 2)
    return rearrange(y, "b n h d -> b n (h d)")


def compute_attention_weights(
    query: Float[Array, "b n d"],
    key: Float[Array, "b m d"],
    heads: int,
    key_mask: Bool[Array, "b m"],
) -> Float[Array, "b n m"]:
    """Returns the weights of `compute_attention`, averaged over the heads."""
    q, k = (rearrange(x, "b n (h d) -> b n h d", h=heads) for x in (query, key))
    return _compute_head_weights(q, k, key_mask[:, None, None]).mean(axis=1)


def _compute_head_weights(
    q: Float[Array, "b n h d"], k: Float[Array, "b m h d"], mask: Bool[Array, "#b 1 #n m"] | None
) -> Float[Array, "b h n m"]:
    return jax.nn.softmax(_compute_logits(q, k), where=mask)


def _compute_logits(
    q: Float[Array, "b n h d"], k: Float[Array, "b m h d"]
) -> Float[Array, "b h n m"]:
    q, k = q.swapaxes(1, 2), k.swapaxes(1, 2)
    return jnp.matmul(q * q.shape[-1] ** -0.5, k.mT, preferred_element_type=jnp.float32)


def _compute_long_attention(
    q: Float[Array, "b n h d"], k: Float[Array, "b m h d"], v: Float[Array, "b m h d"]
) -> Float[Array, "b n h d"]:
    """Normalizes the output instead of the weights, which are much larger."""
    logits = _compute_logits(q, k)
    weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    y = jnp.matmul(weights.astype(v.dtype), v.swapaxes(1, 2), preferred_element_type=jnp.float32)
    return (y / weights.sum(axis=-1, keepdims=True)).astype(v.dtype).swapaxes(1, 2)
