"""Slot Attention (Locatello et al., 2020), with the layers that CODA's code puts around it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from einops import einsum, rearrange
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ocd.config.schema.constants import CLUSTER_INITIALIZATIONS
from ocd.models.clusters import cluster_by_average_linkage
from ocd.models.layers import Linear, make_layer_norm, make_uniform_initializer


@flax.struct.dataclass
class Slots:
    slots: Float[Array, "b k d"]
    attention: Float[Array, "b k h w"]  # the last iteration's softmax over the slots
    state: Float[Array, "b k s"]  # before the output layers; can initialize another image's slots


def make_position_grid(height: int, width: int) -> Float[Array, "h w 4"]:
    y, x = jnp.indices((height, width), jnp.float32) + 0.5
    y, x = y / height, x / width
    return jnp.stack([y, x, 1 - y, 1 - x], axis=-1)


def init_xavier_uniform(
    key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32
) -> Array:
    """Returns PyTorch's Xavier-uniform initialization for a tensor of shape (1, k, s)."""
    _, count, size = shape
    return make_uniform_initializer((6 / ((count + 1) * size)) ** 0.5)(key, shape, dtype)


class GRUCell(nn.Module):
    """PyTorch's cell. Flax's has no bias on two of the hidden state's gates."""

    @nn.compact
    def __call__(
        self, update: Float[Array, "b k s"], state: Float[Array, "b k s"]
    ) -> Float[Array, "b k s"]:
        size = state.shape[-1]
        x_reset, x_keep, x_new = jnp.split(Linear(3 * size, name="input")(update), 3, axis=-1)
        h_reset, h_keep, h_new = jnp.split(Linear(3 * size, name="hidden")(state), 3, axis=-1)
        reset, keep = nn.sigmoid(x_reset + h_reset), nn.sigmoid(x_keep + h_keep)
        return keep * state + (1 - keep) * jnp.tanh(x_new + reset * h_new)


class Iteration(nn.Module):
    """Normalizes attention over the slots, and updates each with its inputs' weighted mean."""

    hidden: int
    epsilon: float
    normalize_attention: Callable[[Array], Array]

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "b n c"], slots: Float[Array, "b k s"]
    ) -> tuple[Float[Array, "b k s"], Float[Array, "b k n"]]:
        channels = inputs.shape[-1]
        size = slots.shape[-1]
        to_query = self.param("query", make_uniform_initializer(size**-0.5), (size, size))
        to_key = self.param("key", make_uniform_initializer(channels**-0.5), (channels, size))
        to_value = self.param("value", make_uniform_initializer(channels**-0.5), (channels, size))

        # The key and value maps are linear, so they act on the k slots instead of the n inputs.
        queries = make_layer_norm("slot_norm")(slots) @ to_query
        logits = einsum(queries @ to_key.T * size**-0.5, inputs, "b k c, b n c -> b k n")
        attention = self.normalize_attention(logits)
        weights = attention + self.epsilon
        means = einsum(weights, inputs, "b k n, b n c -> b k c") / weights.sum(-1, keepdims=True)

        slots = GRUCell(name="gru")(means @ to_value, slots)
        hidden = nn.relu(Linear(self.hidden, name="mlp_in")(make_layer_norm("mlp_norm")(slots)))
        return slots + Linear(size, name="mlp_out")(hidden), attention


class SlotAttention(nn.Module):
    """Slot Attention. A variant overrides `normalize_attention`, or another of its steps.

    The fields come from the config's `slots` section. The layers on the features run in `dtype`.
    Slots and masks are always float32.

    Example:
        >>> class SharpSlotAttention(ocd.SlotAttention):
        ...     def normalize_attention(self, logits):
        ...         return jax.nn.softmax(2 * logits, axis=1)
    """

    has_pytorch_port = True

    count: int
    size: int
    hidden: int
    out_size: int
    iterations: int = 3
    start: str = "gaussian"
    bi_level: bool = False  # with start="learned", this is BO-QSA (Jia et al., 2023)
    epsilon: float = 1e-6
    dtype: DTypeLike = jnp.float32

    @staticmethod
    def read_config(section: Mapping[str, Any]) -> dict[str, Any]:
        names = (
            "count",
            "size",
            "hidden",
            "out_size",
            "iterations",
            "start",
            "bi_level",
            "epsilon",
        )
        return {name: section[name] for name in names}

    @property
    def starts_from_image(self) -> bool:
        """Whether the initial slots are computed from the image."""
        return self.start in CLUSTER_INITIALIZATIONS

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "b h w c"],
        noise: Float[Array, "b k s"],
        initial_state: Float[Array, "b k s"] | None = None,
    ) -> Slots:
        """Returns one slot for each noise vector. `initial_state` replaces the initialization."""
        inputs = self.embed_features(features)
        grid = inputs.reshape(*features.shape[:3], -1)
        slots = initial_slots = (
            self._initialize_slots(noise, grid) if initial_state is None else initial_state
        )
        iterate = Iteration(self.hidden, self.epsilon, self.normalize_attention, name="iteration")
        for index in range(self.iterations):
            if self.bi_level and index == self.iterations - 1:
                # Only the last iteration has a gradient, which passes straight through to the
                # initial slots.
                slots = jax.lax.stop_gradient(slots) + (
                    initial_slots - jax.lax.stop_gradient(initial_slots)
                )
            slots, attention = iterate(inputs, slots)
        return Slots(
            slots=self.project_slots(slots),
            attention=rearrange(attention, "b k (h w) -> b k h w", h=features.shape[1]),
            state=slots,
        )

    @nn.compact
    def embed_features(self, features: Float[Array, "b h w c"]) -> Float[Array, "b n c"]:
        """Returns the inputs of the iterations, `[b, n, c]`, from `features`, `[b, y, x, c]`."""
        _, height, width, channels = features.shape
        x = features + Linear(channels, name="position")(make_position_grid(height, width))
        x = make_layer_norm("feature_norm", self.dtype)(rearrange(x, "b h w c -> b (h w) c"))
        x = nn.relu(Linear(channels, self.dtype, name="feature_mlp_in")(x))
        return make_layer_norm("input_norm")(
            Linear(channels, self.dtype, name="feature_mlp_out")(x)
        )

    def normalize_attention(self, logits: Float[Array, "b k n"]) -> Float[Array, "b k n"]:
        """Returns the attention for `logits`, `[b, k, n]`. It must sum to 1 over the k slots."""
        return jax.nn.softmax(logits, axis=1)

    @nn.compact
    def project_slots(self, slots: Float[Array, "b k s"]) -> Float[Array, "b k d"]:
        """Returns the output slots, `[b, k, out_size]`, from the last iteration's `slots`."""
        return Linear(self.out_size, name="out")(make_layer_norm("out_norm")(slots))

    def _initialize_slots(
        self, noise: Float[Array, "b k s"], inputs: Float[Array, "b h w c"]
    ) -> Float[Array, "b k s"]:
        if self.starts_from_image:
            if self.is_initializing():  # clustering has no parameters, and is slow to trace
                return noise
            cluster = partial(
                cluster_by_average_linkage,
                count=noise.shape[1],
                random_walk=self.start == "random_walk",
            )
            membership = jax.vmap(cluster)(jax.lax.stop_gradient(inputs))
            sums = membership @ rearrange(inputs, "b h w c -> b (h w) c")
            return sums / membership.sum(axis=-1, keepdims=True).clip(1)
        if self.start == "gaussian":
            mean = self.param("mean", init_xavier_uniform, (1, 1, self.size))
            log_std = self.param("log_std", init_xavier_uniform, (1, 1, self.size))
            return mean + jnp.exp(log_std) * noise
        learned = self.param("mean", init_xavier_uniform, (1, self.count, self.size))
        # Slots beyond `count` are sampled from a Gaussian fitted to the learned ones.
        learned_slots = jnp.broadcast_to(learned, (len(noise), self.count, self.size))[
            :, : noise.shape[1]
        ]
        if noise.shape[1] <= self.count:
            return learned_slots
        extra_slots = learned.mean(axis=1) + learned.std(axis=1) * noise[:, self.count :]
        return jnp.concatenate([learned_slots, extra_slots], axis=1)
