"""Measures how much `:fast` raises the gradient's variance, at a `coda_demo` run's weights."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from benchmarks.commands import make_parser
from ocd.checkpoints.loader import ModelLoader
from ocd.data.sources import synthetic
from ocd.method.method import Method, Params

BATCH_COUNT = 256


@partial(jax.jit, static_argnums=0)
def compute_gradient(
    method: Method, trainable: Params, images: Array, step: int
) -> dict[str, Array]:
    random_inputs = method.sample_random_inputs(
        jax.random.fold_in(jax.random.key(0), step), jnp.arange(len(images))
    )
    grads, _ = jax.grad(method.compute_loss, has_aux=True)(
        trainable, {}, {"image": images}, random_inputs
    )
    return {group: ravel_pytree(tree)[0] for group, tree in grads.items()}


def main(argv: list[str]) -> None:
    parser = make_parser("fast_variance")
    parser.add_argument("run", help="a run of coda_demo")
    loader = ModelLoader(parser.parse_args(argv).run)
    method = loader.loaded_method.method
    trainable = loader.loaded_method.trainable
    batch_size = loader.config.batch_size
    size = loader.config.data.size
    images = np.stack(
        [synthetic.generate_scene("train", size, i).image for i in range(BATCH_COUNT * batch_size)]
    )

    def compute_variances(one_in: int) -> dict[str, float]:
        variant = replace(method, contrastive=replace(method.contrastive, one_in=one_in))
        batches = enumerate(np.split(images, BATCH_COUNT))
        grads = [compute_gradient(variant, trainable, batch, step) for step, batch in batches]
        return jax.tree.map(lambda *x: float(np.var(x, axis=0).sum()), *grads)

    plain, fast = compute_variances(1), compute_variances(4)
    for group in plain:
        print(f"{group}: {fast[group] / plain[group]:.3f} times the plain recipe's")
