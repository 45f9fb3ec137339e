"""Slot Attention that normalizes with the Sinkhorn algorithm, so that slots get similar areas.

PYTHONPATH=examples ocd train --config=demo \\
    --config.slots.name=sinkhorn_slot_attention:SinkhornSlotAttention
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import ocd


class SinkhornSlotAttention(ocd.SlotAttention):
    sinkhorn_iterations: int = 3  # set by `slots.kwargs`

    def normalize_attention(self, logits: Float[Array, "b k n"]) -> Float[Array, "b k n"]:
        for _ in range(self.sinkhorn_iterations):
            logits = jax.nn.log_softmax(logits, axis=2)  # each slot has the same total weight
            logits = jax.nn.log_softmax(logits, axis=1)  # each patch's weights sum to 1
        return jnp.exp(logits)
