"""The path from images to slots and masks, shared by `Model.encode` and evaluation.

`encode_batch` runs on the device. `postprocess_masks` takes one image's outputs on the host.
Without merging, `SceneEncoder` skips it and refines on the device.

The callers differ in the slots' initial noise: `Model.encode` shares one sample between all
images, and evaluation samples it by image index. Evaluation with a decoder also needs the latents,
so it calls `Method.compute_slots_and_latents`, as training does.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Array, Float, UInt8

from ocd.inference.slot_matching import reorder_slots
from ocd.masks.options import MaskOptions
from ocd.method.encoder import Batch, Encoder
from ocd.method.method import Params

Outputs = dict[str, np.ndarray]


def encode_batch(
    encoder: Encoder,
    trainable: Params,
    frozen: Params,
    batch: Batch,
    noise: Float[Array, "b k s"],
    initial_state: Float[Array, "b k s"] | None = None,
) -> dict[str, Array]:
    """Returns the fields of `Slots`, and the `features` that they were computed from."""
    features = encoder.compute_features(trainable, frozen, batch)
    slots = encoder.compute_slots(trainable, features, noise, initial_state)
    if initial_state is not None and getattr(encoder.slot_attention, "starts_from_image", False):
        # Such a module finds objects in its initialization, so continued slots would drift and
        # miss a new object. They only decide the order.
        slots = reorder_slots(encoder.compute_slots(trainable, features, noise), slots.attention)
    return vars(slots) | {"features": features}


def unbatch_outputs(outputs: Outputs, valid_count: int) -> Iterator[Outputs]:
    """Yields the outputs of each of the first `valid_count` images of a batch."""
    for index in range(valid_count):
        yield {name: values[index] for name, values in outputs.items()}


def postprocess_masks(
    outputs: Outputs,
    masking: MaskOptions,
    image: UInt8[np.ndarray, "H W 3"] | None,
    mask_names: Iterable[str] = ("attention",),
) -> Outputs:
    """Returns one image's outputs without `features`, and with `mask_names` merged and refined.

    `masking.merge` requires `outputs["features"]`, and `masking.refine` requires `image`.
    """
    outputs = dict(outputs)
    features = outputs.pop("features", None)
    return outputs | {
        name: masking.postprocess_masks(outputs[name], features, image) for name in mask_names
    }
