"""A loss term that makes each patch commit to one slot, and a config that adds it to `demo`.

PYTHONPATH=examples ocd train --config=examples/entropy_loss.py
"""

import jax.numpy as jnp
from jaxtyping import Array, Float
from ml_collections import ConfigDict

import ocd


def compute_entropy_loss(outputs: ocd.ModelOutputs, epsilon: float = 1e-6) -> Float[Array, ""]:
    attention = outputs.attention  # [b, k, y, x]
    return -(attention * jnp.log(attention + epsilon)).sum(axis=1).mean()


def get_config() -> ConfigDict:
    config = ocd.preset("demo")
    config.losses = {"entropy": {"name": "entropy_loss:compute_entropy_loss", "weight": 0.001}}
    return config
