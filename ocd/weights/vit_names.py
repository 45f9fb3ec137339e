"""The names of a ViT's tensors in transformers' and timm's files. They need no JAX."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ocd.weights.files import read_tensors
from ocd.weights.hub import File
from ocd.weights.tables import TensorMapping, map_linear, map_norm

FILES = [File("config.json"), File("model.safetensors")]
DINOV2, TRANSFORMERS, TIMM, DINOV3 = range(4)
PATCH_EMBEDDING = "embeddings.patch_embeddings"
LAYERS = {  # the Flax name, and the PyTorch name in each layout
    "patch_embedding": (
        *2 * [f"{PATCH_EMBEDDING}.projection"],
        "patch_embed.proj",
        PATCH_EMBEDDING,
    ),
    "class_token": (*2 * ["embeddings.cls_token"], "cls_token", "embeddings.cls_token"),
    "positions": (*2 * ["embeddings.position_embeddings"], "pos_embed", ""),
    "norm": ("layernorm", "layernorm", "norm", "norm"),
    "block": ("encoder.layer", "encoder.layer", "blocks", "layer"),
}
BLOCK_LAYERS = {
    "attention_norm": ("norm1", "layernorm_before", "norm1", "norm1"),
    "query": (*2 * ["attention.attention.query"], "attn.q", "attention.q_proj"),
    "key": (*2 * ["attention.attention.key"], "attn.k", "attention.k_proj"),
    "value": (*2 * ["attention.attention.value"], "attn.v", "attention.v_proj"),
    "out": (*2 * ["attention.output.dense"], "attn.proj", "attention.o_proj"),
    "mlp_norm": ("norm2", "layernorm_after", "norm2", "norm2"),
    "mlp_in": ("mlp.fc1", "intermediate.dense", "mlp.fc1", "mlp.up_proj"),
    "mlp_out": ("mlp.fc2", "output.dense", "mlp.fc2", "mlp.down_proj"),
}
UNUSED_TENSORS = ("embeddings.mask_token", "pooler.dense.weight", "pooler.dense.bias")


def read_vit_tensors(
    path: Path, sizes: Mapping[str, Any]
) -> tuple[dict[str, np.ndarray], list[TensorMapping]]:
    """Returns the tensors, with a fused qkv projection split in three, and their name table.

    `sizes` has the ViT's fields. An export may lack those that have a default.
    """
    tensors = {n: x for n, x in read_tensors(path).items() if n not in UNUSED_TENSORS and x.size}
    for name in [name for name in tensors if ".qkv." in name]:
        projections = zip("qkv", np.array_split(tensors.pop(name), 3), strict=True)
        tensors |= {name.replace("qkv", letter): tensor for letter, tensor in projections}
    layout = DINOV2 if sizes["v2"] else TIMM if "cls_token" in tensors else TRANSFORMERS
    if sizes.get("rope_theta"):
        layout = DINOV3
        for name in [name for name in tensors if re.search(r"\.[qkv]_proj\.weight$", name)]:
            zeros = np.zeros(sizes["width"], np.float32)  # DINOv3 omits some of these biases
            tensors.setdefault(name.removesuffix("weight") + "bias", zeros)
    return tensors, _make_name_table(sizes, layout)


def _make_name_table(sizes: Mapping[str, Any], layout: int) -> list[TensorMapping]:
    names = {flax_name: torch_names[layout] for flax_name, torch_names in LAYERS.items()}
    patch = sizes["patch"]
    table = [
        *map_linear("patch_embedding", names["patch_embedding"], (3, patch, patch)),
        TensorMapping("class_token", names["class_token"]),
        *map_norm("norm", names["norm"]),
    ]
    if names["positions"]:
        table.append(TensorMapping("positions", names["positions"]))
    if sizes.get("registers"):
        table.append(TensorMapping("register_tokens", "embeddings.register_tokens"))
    for index in range(sizes["depth"]):
        flax_path, torch_name = f"block_{index}", f"{names['block']}.{index}"
        for layer, layouts in BLOCK_LAYERS.items():
            map_layer = map_norm if layer.endswith("norm") else map_linear
            table += map_layer(f"{flax_path}/{layer}", f"{torch_name}.{layouts[layout]}")
        if sizes.get("gated_mlp"):
            table += map_linear(f"{flax_path}/mlp_gate", f"{torch_name}.mlp.gate_proj")
        if sizes["v2"]:
            table += [
                TensorMapping(f"{flax_path}/attention_scale", f"{torch_name}.layer_scale1.lambda1"),
                TensorMapping(f"{flax_path}/mlp_scale", f"{torch_name}.layer_scale2.lambda1"),
            ]
    return table
