"""Chooses batch sizes and thread counts that bound the memory of an evaluation."""

import math
from dataclasses import dataclass

from ml_collections import ConfigDict

from ocd.config.validation import require_condition
from ocd.data.loader import THREAD_COUNT
from ocd.evaluation.request import EvaluationRequest
from ocd.inference.predict import BATCH_SIZE_PER_DEVICE
from ocd.masks.options import MaskOptions, estimate_encode_bytes
from ocd.masks.refine import UPSAMPLING_FACTOR
from ocd.method.encoder import Encoder

GIB = 2**30
MAX_IMAGES_PER_DEVICE = 64
MEMORY_BUDGET = GIB  # for a device's batch, and again for the host's scoring threads
MAX_BYTES_PER_IMAGE = 3 * GIB
FLOAT_BYTES = 4


@dataclass(frozen=True)
class MaskMemory:
    """Estimated peak bytes for one image's masks."""

    device_bytes: float
    host_bytes: float

    def limit_batch_size(self, batch_size: int, device_count: int) -> int:
        return min(batch_size, max(int(MEMORY_BUDGET // self.device_bytes), 1) * device_count)

    @property
    def thread_count(self) -> int:
        return min(THREAD_COUNT, max(int(MEMORY_BUDGET // self.host_bytes), 1))


def choose_batch_size(request: EvaluationRequest, image_count: int, device_count: int) -> int:
    """Returns an even multiple of `device_count`, since images exchange slots in pairs."""
    batch_size = request.batch_size or BATCH_SIZE_PER_DEVICE * device_count
    if request.batch_size or request.images:  # otherwise it rounds as validation does
        batch_size = min(batch_size, image_count, MAX_IMAGES_PER_DEVICE * device_count)
    return batch_size + -batch_size % math.lcm(2, device_count)


def estimate_mask_memory(
    config: ConfigDict, encoder: Encoder, masking: MaskOptions, baselines: bool
) -> MaskMemory:
    """Raises `UserError` if options beyond the trained ones make a single image too large.

    The factors count the float32 arrays of each shape that are alive at once.
    """
    grid_size = encoder.feature_shape[0] * masking.resolution / config.data.size
    patch_count, slot_count = grid_size**2, masking.slots
    mask_size = (
        min(UPSAMPLING_FACTOR * grid_size, masking.resolution) if masking.refine else grid_size
    )
    mask_count = 2 + 3 * baselines + 3 * masking.refine
    host_floats = slot_count * mask_size * (mask_count * mask_size + 4 * config.data.score_size)
    if baselines:
        host_floats += 4 * patch_count**2  # pairwise distances

    memory = MaskMemory(
        estimate_encode_bytes(config, encoder.backbone_shape, masking, 1), FLOAT_BYTES * host_floats
    )
    byte_count = memory.device_bytes + memory.host_bytes
    as_trained = masking.resolution == config.data.size and slot_count <= config.slots.count
    baselines_hint = ", or add --no-baselines" if baselines else ""
    require_condition(
        as_trained or byte_count <= MAX_BYTES_PER_IMAGE,
        f"resolution={masking.resolution} with slots={slot_count} needs about "
        f"{byte_count / GIB:.1f} GiB for one image, and the limit is {MAX_BYTES_PER_IMAGE // GIB} "
        f"GiB. Lower --resolution or --slots{baselines_hint}.",
    )
    return memory
