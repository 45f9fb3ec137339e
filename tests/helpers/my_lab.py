"""Components as a user writes them: with Flax, and the public names of `ocd` alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import ocd

GAINS = 1.0  # a constant of `FrozenBackbone` that is neither a field nor a parameter


class PatchBackbone(nn.Module):
    width: int
    patch: tuple = (4, 4)

    @nn.compact
    def __call__(self, images):
        return nn.Conv(self.width, self.patch, self.patch, padding="VALID")(images)


class FrozenBackbone(PatchBackbone):
    seed: int = 0

    @nn.compact
    def __call__(self, images):
        return GAINS * super().__call__(images)

    def load_pretrained_params(self):
        kernel = np.random.default_rng(self.seed).normal(size=(*self.patch, 3, self.width))
        return {"Conv_0": {"kernel": kernel / 7, "bias": np.zeros(self.width)}}


class PixelBackbone(nn.Module):
    """Has no parameters."""

    def __call__(self, images):
        return images


class SoftKMeans(nn.Module):
    @nn.compact
    def __call__(self, features, noise):
        points = nn.Dense(noise.shape[-1])(features)
        logits = jnp.einsum("bkd,byxd->bkyx", noise, points)
        attention = jax.nn.softmax(logits * self.param("scale", nn.initializers.ones, ()), axis=1)
        weights = attention / (attention.sum(axis=(2, 3), keepdims=True) + 1e-6)
        return jnp.einsum("bkyx,byxd->bkd", weights, points), attention


class BroadcastDecoder(nn.Module):
    conditioning = "reconstruction"
    returns_masks = True

    output_shape: tuple

    @nn.compact
    def __call__(self, slots):
        height, width, channels = self.output_shape
        shape = height, width, slots.shape[-1]
        position = self.param("position", nn.initializers.normal(1), shape)
        x = nn.Dense(channels + 1)(jnp.tanh(slots[:, :, None, None] + position))
        masks = jax.nn.softmax(x[..., -1], axis=1)
        return ocd.DenoiserOutput((masks[..., None] * x[..., :-1]).sum(axis=1), masks)


class PooledDenoiser(nn.Module):
    conditioning = "slots"

    @nn.compact
    def __call__(self, noisy, t, slots, present):
        pooled = jnp.concatenate([(slots * present[..., None]).sum(axis=1), t[:, None] / 1000], -1)
        x = nn.Dense(8)(noisy) + nn.Dense(8)(pooled)[:, None, None]
        return nn.Dense(noisy.shape[-1])(jnp.tanh(x))


class ContextDenoiser(PooledDenoiser):
    conditioning = "context"

    @nn.compact
    def __call__(self, noisy, t, context):
        return super().__call__(noisy, t, context.tokens, context.key_mask)


def compute_norm_loss(outputs, power):
    return (jnp.abs(outputs["slots"]) ** power).mean()


def load_examples(split, count):
    rng = np.random.default_rng([count, split == "val"])
    instances = rng.integers(0, 3, (count, 2, 2)).repeat(8, axis=1).repeat(8, axis=2)
    colors = rng.integers(0, 256, (count, 3, 3), np.uint8)
    return [{"image": c[i], "instances": i} for c, i in zip(colors, instances, strict=True)]
