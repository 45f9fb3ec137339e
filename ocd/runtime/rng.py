"""Random keys derived from a seed and a purpose, so that each use has an independent stream."""

import zlib

import jax
from jaxtyping import Array, Key


def make_named_key(seed: int | Array, purpose: str) -> Key[Array, ""]:
    return jax.random.fold_in(jax.random.key(seed), zlib.crc32(purpose.encode()))
