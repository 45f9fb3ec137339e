"""The file and tensor names of each parameter group, for both reading and writing."""

from dataclasses import replace

import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from ocd.method.components import get_decoder_traits, has_pytorch_port
from ocd.models.slot_attention import make_position_grid
from ocd.weights import slot_attention
from ocd.weights.model_files import ENCODER, OTHER_WEIGHTS, UNET
from ocd.weights.names import Params, make_identity_name_table
from ocd.weights.tables import TensorMapping

# The two buffers of the authors' encoder.
PROMPT_TENSOR = "null_embedding"
GRID_TENSOR = "slot_attn.pos.pe"
SECTION_BY_GROUP = {
    "backbone": "backbone",
    "slots": "slots",
    "denoiser": "denoiser",
    "unconditional": "denoiser",
}


def get_name_table(
    group: str, shapes: Params, config: ConfigDict
) -> tuple[str, list[TensorMapping]]:
    """Returns the file of `group`, and the tensor mappings of the tree {group: shapes}."""
    if group == "registers":
        name = "register_tokens" if config.registers.kind == "learned" else "negative_tokens"
        return ENCODER, [TensorMapping(group, name)]
    section = SECTION_BY_GROUP.get(group)
    is_ported = not section or has_pytorch_port(config, section)
    file, prefix = (ENCODER, "slot_attn.") if group == "slots" else (OTHER_WEIGHTS, f"{group}.")
    if group == "denoiser" and get_decoder_traits(config).is_pretrained:
        file, prefix = UNET, ""
        mappings = make_identity_name_table(shapes)
    elif not is_ported:  # Flax's names and axis order, which suit any parameters
        mappings = [TensorMapping(path, path) for path in flatten_dict(shapes, sep="/")]
    elif group == "slots":
        mappings = slot_attention.make_name_table(
            config.slots.kwargs.get("start", config.slots.start)
        )
    else:
        mappings = make_identity_name_table(shapes)
    return file, [
        replace(
            mapping,
            flax_path=f"{group}/{mapping.flax_path}",
            torch_name=prefix + mapping.torch_name,
        )
        for mapping in mappings
    ]


def make_grid_buffer(grid_size: int) -> np.ndarray:
    return np.ascontiguousarray(
        np.moveaxis(np.asarray(make_position_grid(grid_size, grid_size)), -1, 0)[None]
    )
