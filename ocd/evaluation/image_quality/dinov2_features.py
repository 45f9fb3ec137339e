"""DINOv2's class token, for Fréchet and kernel distances that need no PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from ocd.config.validation import require_condition
from ocd.data.images import to_image_batch
from ocd.method.encoder import normalize_pixels
from ocd.models.layers import apply_params
from ocd.runtime.padding import split_into_padded_batches
from ocd.runtime.sharding import (
    get_replicated_sharding,
    jit_data_parallel,
    make_mesh,
    put_on_devices,
)
from ocd.weights import hub, vit, vit_names
from ocd.weights.names import Params

SOURCE = "facebook/dinov2-small"
MIN_PATCHES, MAX_PATCHES = 4, 16  # per axis; a small image gains nothing from more
BATCH_SIZE_PER_DEVICE = 8


class Dinov2:
    """Computes DINOv2's class token for each image of a uint8 batch.

    Args:
        source: A hub id or a directory. Stein et al., 2023, use facebook/dinov2-large.

    Example:
        >>> features = Dinov2()(images)["features"]
    """

    def __init__(self, source: str = SOURCE) -> None:
        directory, origin = hub.locate_files(str(source), vit_names.FILES, "--dinov2")
        self._network = vit.read_network(directory, jnp.float32)
        mesh = make_mesh()
        require_condition(self._network.family == "dinov2", f"{source} is not a DINOv2 model.")
        params = vit.read_params(directory / origin.weights, self._network)
        self._params = put_on_devices(params, get_replicated_sharding(mesh))
        self._batch_size = BATCH_SIZE_PER_DEVICE * mesh.size
        self._embed = jit_data_parallel(self._compute_class_token, mesh)
        self.identity = origin.sha256

    def __call__(self, images: UInt8[np.ndarray, "n h w 3"]) -> dict[str, np.ndarray]:
        features = [
            np.asarray(self._embed(self._params, batch.values))[: batch.valid_count]
            for batch in split_into_padded_batches(to_image_batch(images), self._batch_size)
        ]
        return {"features": np.concatenate(features)}

    def _compute_class_token(self, params: Params, images: UInt8[Array, "b h w 3"]) -> Array:
        patch_size = self._network.patch
        size = patch_size * int(
            np.clip(max(images.shape[1:3]) // patch_size, MIN_PATCHES, MAX_PATCHES)
        )
        with jax.default_matmul_precision("float32"):
            x = jax.image.resize(normalize_pixels(images), (len(images), size, size, 3), "cubic")
            return apply_params(self._network, params, x, pooled=True)
