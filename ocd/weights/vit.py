"""Reads DINOv2 and DINOv3 in transformers' layout, and DINO in transformers' or timm's."""

from pathlib import Path

import jax
import numpy as np
from jax.typing import DTypeLike

from ocd.config.backbone_features import parse_features
from ocd.models.backbones.vit import ViT
from ocd.runtime.trace_cache import compute_shapes
from ocd.weights.files import read_json, read_options, require_implemented
from ocd.weights.names import Params, convert_from_torch
from ocd.weights.vit_names import read_vit_tensors

TIMM_SIZES = {  # width, heads and patch; timm's config gives only a name
    f"vit_{name}_patch{patch}_224": (width, width // 64, patch)
    for name, width in [("small", 384), ("base", 768)]
    for patch in (8, 16)
}


def read_network(directory: Path, dtype: DTypeLike, features: str = "tokens") -> ViT:
    network = _read_sizes(directory / "config.json")
    parse_features(features, network.depth)
    return network.clone(dtype=dtype, features=features)


def _read_sizes(path: Path) -> ViT:
    raw_config = read_json(path)
    model_type = raw_config.get("model_type")
    if model_type == "dinov3_vit":
        return _read_dinov3_sizes(path)
    if name := raw_config.get("architecture"):
        require_implemented(name in TIMM_SIZES, path, "architecture", name)
        width, heads, patch = TIMM_SIZES[name]
        return ViT(width, 12, heads, patch=patch, table_side=224 // patch, v2=False)

    v2 = model_type != "vit"
    has_registers = model_type == "dinov2_with_registers"
    config = read_options(
        path,
        defaults={
            "hidden_size": 768,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "image_size": 224,
            "patch_size": 14 if v2 and not has_registers else 16,
            "layer_norm_eps": 1e-6 if v2 else 1e-12,
            "num_register_tokens": 4 if has_registers else 0,
        }
        | ({"mlp_ratio": 4} if v2 else {"intermediate_size": 3072}),
        fixed={
            "model_type": model_type if has_registers or not v2 else "dinov2",
            "hidden_act": "gelu",
            "num_channels": 3,
            "qkv_bias": True,
            "use_swiglu_ffn": False,
        },
    )
    width = config["hidden_size"]
    return ViT(
        width=width,
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        mlp_ratio=config["mlp_ratio"] if v2 else config["intermediate_size"] // width,
        patch=config["patch_size"],
        table_side=config["image_size"] // config["patch_size"],
        v2=v2,
        epsilon=config["layer_norm_eps"],
        registers=config["num_register_tokens"],
    )


def _read_dinov3_sizes(path: Path) -> ViT:
    is_gated = bool(read_json(path).get("use_gated_mlp"))
    config = read_options(
        path,
        defaults={
            "hidden_size": 384,
            "intermediate_size": 1536,
            "num_hidden_layers": 12,
            "num_attention_heads": 6,
            "patch_size": 16,
            "layer_norm_eps": 1e-5,
            "rope_theta": 100.0,
            "num_register_tokens": 0,
            "hidden_act": "gelu",
        },
        fixed={"num_channels": 3, "proj_bias": True, "mlp_bias": True},
    )
    activation = config["hidden_act"]
    require_implemented(
        activation == ("silu" if is_gated else "gelu"), path, "hidden_act", activation
    )
    return ViT(
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        mlp_ratio=config["intermediate_size"] // config["hidden_size"],
        patch=config["patch_size"],
        epsilon=config["layer_norm_eps"],
        registers=config["num_register_tokens"],
        rope_theta=config["rope_theta"],
        gated_mlp=is_gated,
    )


def read_params(path: Path, network: ViT) -> Params:
    tensors, table = read_vit_tensors(path, vars(network))
    image = np.zeros((1, network.patch, network.patch, 3), np.float32)
    shapes = compute_shapes(lambda: network.init(jax.random.key(0), image)["params"], network)
    return convert_from_torch(table, tensors, shapes, str(path))
