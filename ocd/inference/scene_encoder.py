"""Encodes a user's images to a `Scene`, in batches that fit the memory budget."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from ml_collections import ConfigDict
from PIL import Image

from ocd.checkpoints.loader import ModelParams
from ocd.config.validation import require_condition
from ocd.data.images import to_image
from ocd.data.memory_budget import THREAD_BUDGET_BYTES, reserve_memory
from ocd.data.transforms import compute_input_size
from ocd.inference.encoding import Outputs, encode_batch, postprocess_masks, unbatch_outputs
from ocd.inference.inputs import ImageLike
from ocd.masks.options import MaskOptions, check_mask_size, estimate_encode_bytes
from ocd.masks.refine import compute_refined_masks
from ocd.method.encoder import Encoder, Features
from ocd.method.method import Params
from ocd.models.slot_attention import Slots
from ocd.runtime.jit import jit
from ocd.runtime.padding import take_padded_batch
from ocd.runtime.partial_batch import map_valid_chunks
from ocd.runtime.trace_cache import jit_cached
from ocd.scene import Scene

if TYPE_CHECKING:  # it imports SciPy, which is slow, and which masks do not need
    from ocd.inference.objectness import ImageFeatures

SCRATCH_BYTES = 200_000_000  # of a device call, such as for a ViT's attention weights
MAX_BATCH_SIZE = 8  # images in one device call
ACCELERATOR_CHUNK_SIZE = 4  # of those, how many run at once; a CPU is no faster with more than one


class Partition(NamedTuple):
    """The fields of `Slots` for one image, on the host."""

    slots: Float[np.ndarray, "k d"]
    attention: Float[np.ndarray, "k h w"]
    state: Float[np.ndarray, "k s"]


class SceneEncoder:
    """Holds an encoder's parameters and its compiled function."""

    def __init__(self, config: ConfigDict, encoder: Encoder, params: ModelParams) -> None:
        self.config = config
        self.params = params
        self._state_size = encoder.state_size
        self.backbone_shape = encoder.backbone_shape
        self._encode_pixels = jit_cached(
            partial(_encode_pixels, encoder),
            cache_key=("encode_pixels", config.to_dict(), encoder),
            static_argnames="masking",
        )
        self._encode_partitions = jit(
            partial(_encode_partitions, encoder), static_argnames="slot_counts"
        )
        self._has_centered_features = encoder.pca_component_count > 0

    def encode_scene(
        self,
        images: Sequence[ImageLike],
        masking: MaskOptions,
        seed: int,
        start: Scene | None = None,
        has_explicit_slots: bool = False,
    ) -> Scene:
        """Returns a batched scene.

        `start` sets the slot count and whether slots are merged. With `has_explicit_slots`,
        `masking` decides the merging instead, and its slot count must equal that of `start`.
        """
        pixels, original_size = load_pixels(images, masking.resolution)
        initial_state = None
        if start is not None:
            expected_count = masking.slots if has_explicit_slots else None
            initial_state = self._broadcast_state(start, len(pixels), expected_count)
            merge = masking.merge if has_explicit_slots else start.merging
            masking = replace(masking, slots=initial_state.shape[1], merge=merge)
            check_mask_size(self.config, self.backbone_shape, masking)

        batch_size = self.get_batch_size(pixels[0], masking)
        outputs = []
        for index in range(0, len(pixels), batch_size):
            batch = np.s_[index : index + batch_size]
            state = None if initial_state is None else initial_state[batch]
            outputs += self.encode_pixels(pixels[batch], masking, seed, state)
        arrays = jax.tree.map(lambda *values: np.stack(values), *outputs)
        return build_scene(arrays, original_size, masking)

    def get_batch_size(self, pixels: UInt8[np.ndarray, "h w 3"], masking: MaskOptions) -> int:
        """Returns how many images of this shape fit one device call. It is a power of two."""
        count = min(THREAD_BUDGET_BYTES // self._estimate_bytes(pixels, masking), MAX_BATCH_SIZE)
        return 2 ** (max(count, 1).bit_length() - 1)

    def encode_pixels(
        self,
        pixels: UInt8[np.ndarray, "n h w 3"],
        masking: MaskOptions,
        seed: int,
        initial_state: Float[np.ndarray, "n k s"] | None = None,
    ) -> list[Outputs]:
        """Returns the post-processed outputs of at most `get_batch_size` images."""
        batch_size = self.get_batch_size(pixels[0], masking)
        batch = jax.tree.map(lambda x: take_padded_batch(x, batch_size), (pixels, initial_state))
        with reserve_memory(batch_size * self._estimate_bytes(pixels[0], masking) + SCRATCH_BYTES):
            arrays = self._encode_pixels(
                *self.params, *batch, np.int32(len(pixels)), np.uint32(seed), masking=masking
            )
            outputs = unbatch_outputs(jax.device_get(arrays), len(pixels))
            if not masking.merge:
                return list(outputs)
            pairs = zip(outputs, pixels, strict=True)
            return [postprocess_masks(values, masking, image) for values, image in pairs]

    def encode_partitions(
        self,
        pixels: UInt8[np.ndarray, "h w 3"],
        masking: MaskOptions,
        seed: int,
        slot_counts: Sequence[int],
    ) -> tuple["ImageFeatures", list[Partition]]:
        """Returns one image's features, and its slots for each count, without post-processing."""
        from ocd.inference.objectness import ImageFeatures

        image_bytes = self._estimate_bytes(pixels, replace(masking, slots=sum(slot_counts)))
        with reserve_memory(image_bytes + SCRATCH_BYTES):
            outputs = self._encode_partitions(
                *self.params, pixels[None], np.uint32(seed), slot_counts=tuple(slot_counts)
            )
            features, descriptors, slots = jax.tree.map(lambda x: x[0], jax.device_get(outputs))
        partitions = [Partition(**vars(arrays)) for arrays in slots]
        return ImageFeatures(features, descriptors, self._has_centered_features), partitions

    def _estimate_bytes(self, pixels: UInt8[np.ndarray, "h w 3"], masking: MaskOptions) -> int:
        aspect_ratio = max(pixels.shape[:2]) / min(pixels.shape[:2])
        return estimate_encode_bytes(self.config, self.backbone_shape, masking, aspect_ratio)

    def _broadcast_state(
        self, start: Scene, image_count: int, expected_slot_count: int | None
    ) -> Float[np.ndarray, "b k s"]:
        require_condition(
            isinstance(start, Scene),
            f"start is of type {type(start).__name__}, but must be a Scene. Give the result of "
            "encoding the previous frame.",
        )
        *batch_shape, slot_count, slot_size = start.state.shape
        require_condition(
            slot_size == self._state_size,
            f"`start` must be this model's scene: start.state has slot size {slot_size}, "
            f"expected {self._state_size}.",
        )
        require_condition(
            batch_shape in ([], [image_count]),
            f"`start` must be the scene of one image or of all {image_count} images, but it has "
            f"batch shape {tuple(batch_shape)}.",
        )
        require_condition(
            expected_slot_count in (None, slot_count),
            f"`start` sets the number of slots to {slot_count}, but `slots` requests "
            f"{expected_slot_count}. Omit `slots`.",
        )
        return np.broadcast_to(start.state, (image_count, slot_count, slot_size))


def build_scene(arrays: Outputs, size: tuple[int, int], masking: MaskOptions) -> Scene:
    """Returns the scene of one image's outputs, or of a batch's. `size` is the images' own."""
    present = np.logical_or(arrays["attention"].any(axis=(-2, -1)), not masking.merge)
    slots, attention, state = (arrays[name] for name in Partition._fields)
    return Scene(slots, attention, state, size, present=present, merging=masking.merge)


def load_pixels(
    images: Sequence[ImageLike], resolution: int
) -> tuple[UInt8[np.ndarray, "n h w 3"], tuple[int, int]]:
    """Returns the images resized to a short side of `resolution`, and their original size."""
    require_condition(len(images) > 0, "The batch is empty. Give at least one image.")
    original_sizes = set()
    pixels = []
    for image in map(to_image, images):
        original_sizes.add((image.height, image.width))
        size = compute_input_size(image, resolution)
        pixels.append(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))
    require_condition(
        len(original_sizes) == 1, "The batch's images differ in size. Encode them one at a time."
    )
    return np.stack(pixels), original_sizes.pop()


def _encode_pixels(
    encoder: Encoder,
    trainable: Params,
    frozen: Params,
    pixels: UInt8[Array, "b h w 3"],
    initial_state: Float[Array, "b k s"] | None,
    valid_count: Int[Array, ""],
    seed: Array,
    masking: MaskOptions,
) -> dict[str, Array]:
    """Returns the fields of `Slots` for a padded batch.

    Merging runs on the host, so with `masking.merge` this adds `features` and does not refine.
    """
    chunk_size = 1 if jax.default_backend() == "cpu" else min(ACCELERATOR_CHUNK_SIZE, len(pixels))
    noise = encoder.sample_shared_noise(seed, masking.slots).repeat(chunk_size, 0)

    def encode_chunk(chunk: tuple[Array, Array | None]) -> dict[str, Array]:
        images, state = chunk
        outputs = encode_batch(encoder, trainable, frozen, {"image": images}, noise, state)
        if not masking.merge:
            del outputs["features"]
            if masking.refine:
                outputs["attention"] = jax.vmap(compute_refined_masks)(outputs["attention"], images)
        return outputs

    return map_valid_chunks(encode_chunk, (pixels, initial_state), valid_count, chunk_size)


def _encode_partitions(
    encoder: Encoder,
    trainable: Params,
    frozen: Params,
    pixels: UInt8[Array, "1 h w 3"],
    seed: Array,
    slot_counts: tuple[int, ...],
) -> tuple[Features, Features, list[Slots]]:
    features, descriptors = encoder.compute_features_and_descriptors(trainable, frozen, pixels)
    slots = [
        encoder.compute_slots(trainable, features, encoder.sample_shared_noise(seed, count))
        for count in slot_counts
    ]
    return features, descriptors, slots
