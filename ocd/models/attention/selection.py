"""Chooses the attention implementation for the platform."""

import logging
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from ocd.errors import UserError, summarize_error
from ocd.models.attention.dot_product import compute_attention
from ocd.runtime import distributed

FUSED_IMPLEMENTATIONS = {"gpu": "cudnn", "tpu": "splash"}
PROBE_SHAPE = (2, 257, 80)  # an odd sequence length
PROBE_HEADS = 2  # gives Stable Diffusion's smallest head size, 40
TOLERANCE = 0.05  # relative to the largest value, in bfloat16

log = logging.getLogger(__name__)


@cache
def select_attention_implementation(requested: str) -> str:
    """Returns xla, cudnn or splash for `requested`, which is auto, fused or xla.

    A fused kernel is selected only if its results match XLA's on the current device.
    """
    implementation = FUSED_IMPLEMENTATIONS.get(jax.default_backend())
    if requested == "xla" or (requested == "auto" and not implementation):
        return "xla"
    failure = (
        _probe_implementation(implementation) if implementation else "there is none for the CPU"
    )
    if implementation and distributed.all_reduce_and(not failure):
        return implementation
    message = (
        f"The fused attention kernel cannot be used ({failure or 'it fails on another host'})."
    )
    if requested == "fused":
        raise UserError(f"{message} Use --config.attention=auto.")
    log.warning("Warning: %s Using XLA's, which is slower.", message)
    return "xla"


def _probe_implementation(implementation: str) -> str | None:
    """Returns why `implementation` fails or differs from XLA's, or None if it matches."""
    *qkv, cotangent = np.random.default_rng(0).normal(size=(4, *PROBE_SHAPE)).astype(jnp.bfloat16)
    alternating_mask = np.indices(PROBE_SHAPE[:2]).sum(axis=0) % 2 == 0

    def compute_outputs_and_gradients(implementation: str) -> np.ndarray:
        def run_vjp(key_mask: jax.Array | None, *qkv: jax.Array) -> jax.Array:
            attend = partial(
                compute_attention,
                heads=PROBE_HEADS,
                key_mask=key_mask,
                implementation=implementation,
            )
            y, backward = jax.vjp(attend, *qkv)
            return jnp.stack([y, *backward(cotangent)])

        return np.array(
            [jax.jit(run_vjp)(mask, *qkv) for mask in (None, alternating_mask)], np.float32
        )

    try:
        fused, expected = (
            compute_outputs_and_gradients(implementation),
            compute_outputs_and_gradients("xla"),
        )
    except Exception as error:  # an old GPU or cuDNN fails in JAX, in XLA or in the library
        return summarize_error(error)
    is_close = np.abs(fused - expected).max() <= TOLERANCE * np.abs(expected).max()
    return None if is_close else "its results differ from XLA's"
