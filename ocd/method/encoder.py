"""From an image to its slots: a backbone, then a slot module.

These are pure functions. `trainable` has the group `slots`, and `backbone` if that is trained.
`frozen` may have `backbone` and `projection`. A batch has `image` (uint8), or the frozen backbone's
cached `features`, or both.
"""

import inspect
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Key, UInt8

from ocd.config.validation import require_condition
from ocd.models.backbones.projection import project_features
from ocd.models.k_means_init import init_as_k_means
from ocd.models.layers import apply_params
from ocd.models.slot_attention import Slots
from ocd.runtime.rng import make_named_key
from ocd.weights.names import Params

Batch = dict[str, Any]
Features = Float[Array, "b h w c"]


def normalize_pixels(images: UInt8[Array, "b h w 3"]) -> Float[Array, "b h w 3"]:
    return images.astype(jnp.float32) / 127.5 - 1


def init_params(network: nn.Module, key: Key[Array, ""], *inputs: Any) -> Params:
    """Returns the initial parameters of `network`, which may have none."""
    return dict(network.init(key, *inputs).get("params", {}))


@dataclass(frozen=True, eq=False)
class Encoder:
    image_size: int
    backbone: nn.Module
    trains_backbone: bool
    backbone_size: int  # to which an image of `image_size` is resized for the backbone
    input_multiple: int  # the backbone's input height and width are multiples of this
    backbone_shape: tuple[int, int, int]  # the backbone's output, for a square image
    storage_dtype: str  # of a frozen backbone's features
    pca_component_count: int  # 0 for no projection
    slot_attention: nn.Module
    slot_count: int
    slot_size: int  # of the initialization noise
    state_size: int  # of `Slots.state`
    out_size: int
    k_means_init: bool
    dtype: DTypeLike

    @property
    def feature_shape(self) -> tuple[int, int, int]:
        """The slot module's input, for a square image."""
        height, width, channels = self.backbone_shape
        return height, width, self.pca_component_count or channels

    def init(self, key: Key[Array, ""]) -> Params:
        backbone_key, slots_key = jax.random.split(key)
        inputs = jnp.zeros((1, *self.feature_shape)), self.sample_slot_noise(key, jnp.arange(1))
        slots = init_params(self.slot_attention, slots_key, *inputs)
        trainable = {"slots": init_as_k_means(slots) if self.k_means_init else slots}
        if self.trains_backbone:
            image = jnp.zeros((1, self.image_size, self.image_size, 3))
            trainable["backbone"] = init_params(self.backbone, backbone_key, image)
        return {group: params for group, params in trainable.items() if params}

    def get_fitted_shapes(self) -> Params:
        """Returns the shapes of the frozen parameters fitted to the data, which a run saves."""
        if not self.pca_component_count:
            return {}
        make_abstract_array = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
        width = self.backbone_shape[-1]
        return {
            "projection": {
                "mean": make_abstract_array((width,)),
                "axes": make_abstract_array((width, self.pca_component_count)),
            }
        }

    def sample_slot_noise(
        self, key: Key[Array, ""], batch_indices: Int[Array, " b"], count: int | None = None
    ) -> Float[Array, "b k s"]:
        """Returns the slots' initialization noise, from the first subkey of each batch index."""

        def sample_example(batch_index: Int[Array, ""]) -> Float[Array, "k s"]:
            (noise_key,) = jax.random.split(jax.random.fold_in(key, batch_index), 1)
            return jax.random.normal(noise_key, (count or self.slot_count, self.slot_size))

        return jax.vmap(sample_example)(batch_indices)

    def sample_shared_noise(self, seed: int | Array, count: int) -> Float[Array, "1 k s"]:
        """Returns the initialization noise of `Model.encode`, which all images share."""
        return jax.random.normal(make_named_key(seed, "encode"), (1, count, self.slot_size))

    def compute_frozen_features(self, frozen: Params, images: UInt8[Array, "b H W 3"]) -> Features:
        """Returns the features as cached, in `storage_dtype`. Uncached steps round alike."""
        features = apply_params(self.backbone, frozen["backbone"], self._preprocess_images(images))
        return self._round_to_storage(features)

    def compute_features(self, trainable: Params, frozen: Params, batch: Batch) -> Features:
        if self.trains_backbone:
            images = self._preprocess_images(batch["image"])
            features = apply_params(self.backbone, trainable.get("backbone", {}), images)
            return features.astype(jnp.float32)
        features = batch.get("features")
        if features is None:
            features = self.compute_frozen_features(frozen, batch["image"])
        features = features.astype(jnp.float32)
        return (
            project_features(frozen["projection"], features)
            if self.pca_component_count
            else features
        )

    def compute_features_and_descriptors(
        self, trainable: Params, frozen: Params, images: UInt8[Array, "b H W 3"]
    ) -> tuple[Features, Float[Array, "b h w d"]]:
        """Returns the features, and the backbone's final tokens or else the features again.

        Attention keys separate objects better, but tokens tell their categories apart better.
        """
        if self.trains_backbone or not getattr(self.backbone, "returns_tokens", False):
            features = self.compute_features(trainable, frozen, {"image": images})
            return features, features
        features, tokens = apply_params(
            self.backbone, frozen["backbone"], self._preprocess_images(images), with_tokens=True
        )
        batch = {"features": self._round_to_storage(features)}
        return self.compute_features(trainable, frozen, batch), tokens

    def compute_slots(
        self,
        trainable: Params,
        features: Features,
        noise: Float[Array, "b k s"],
        initial_state: Float[Array, "b k s"] | None = None,
    ) -> Slots:
        inputs = (features, noise) if initial_state is None else (features, noise, initial_state)
        require_condition(
            len(inspect.signature(self.slot_attention.__call__).parameters) >= len(inputs),
            f"`start` needs a slot module that takes (features, noise, initial_state), which "
            f"{type(self.slot_attention).__name__} does not.",
        )
        output = apply_params(self.slot_attention, trainable.get("slots", {}), *inputs)
        if isinstance(output, Slots):
            return output
        slots, attention = (array.astype(jnp.float32) for array in output)
        return Slots(slots, attention, state=slots)

    def _round_to_storage(self, features: Features) -> Features:
        # Without the barrier, XLA may elide a cast that is immediately reversed.
        return jax.lax.optimization_barrier(features.astype(self.storage_dtype))

    def _preprocess_images(self, images: UInt8[Array, "b H W 3"]) -> Float[Array, "b y x 3"]:
        """Resizes `images` by the backbone's scale, to the nearest shape that it supports."""
        scale = Fraction(self.backbone_size, self.image_size * self.input_multiple)
        sizes = (round(size * scale) * self.input_multiple for size in images.shape[1:3])
        return jax.image.resize(normalize_pixels(images), (len(images), *sizes, 3), "linear")
