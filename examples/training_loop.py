"""Finetunes a model on a few images with a loop of one's own, on `model.method`.

python examples/training_loop.py MODEL IMAGE_DIRECTORY
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image, ImageOps

import ocd

BATCH_SIZE = 8


def finetune_model(model: ocd.Model, images: np.ndarray, steps: int = 50) -> tuple[Any, list]:
    """Returns the trainable parameters after `steps` steps on uint8 `images`, and the losses."""
    method = model.method
    trainable, frozen = model.params
    optimizer = optax.adam(3e-4)

    @jax.jit
    def train_step(trainable: Any, opt_state: Any, frozen: Any, batch: Any, key: Any) -> Any:
        random_inputs = method.sample_random_inputs(key, jnp.arange(BATCH_SIZE))
        compute_gradients = jax.grad(method.compute_loss, has_aux=True)
        grads, metrics = compute_gradients(trainable, frozen, batch, random_inputs)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(trainable, updates), opt_state, metrics["loss"]

    opt_state = optimizer.init(trainable)
    rng = np.random.default_rng(0)
    losses = []
    for key in jax.random.split(jax.random.key(0), steps):
        batch = {"image": rng.choice(images, BATCH_SIZE)}
        trainable, opt_state, loss = train_step(trainable, opt_state, frozen, batch, key)
        losses.append(loss)
    return trainable, jax.device_get(losses)


if __name__ == "__main__":
    model = ocd.load(sys.argv[1])
    size = (model.config.data.size,) * 2
    paths = ocd.find_images(sys.argv[2])
    images = np.array([ImageOps.fit(Image.open(path).convert("RGB"), size) for path in paths])
    _, losses = finetune_model(model, images)
    print(f"Mean loss: {np.mean(losses[:10]):.4f} at first, {np.mean(losses[-10:]):.4f} at last")
