"""Describes a model's network sizes and preprocessing, for programs without JAX."""

from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from ocd.checkpoints.loader import ModelLoader
from ocd.data.transforms import ASPECT_RATIOS
from ocd.method.components import (
    get_decoder_traits,
    get_field_values,
    has_pytorch_port,
    reads_backbone_source,
)
from ocd.models.backbones.vit import IMAGENET_MEAN, IMAGENET_STD

EXCLUDED_FIELDS = ("dtype", "attention_implementation", "remat")


def describe_networks(loader: ModelLoader) -> dict[str, Any]:
    encoder = loader.encoder
    config = loader.config
    networks = {
        "backbone": _describe_component(config, "backbone", encoder.backbone),
        "slot_attention": _describe_component(
            config, "slots", encoder.slot_attention, channels=encoder.feature_shape[-1]
        ),
    }
    if not get_decoder_traits(config).is_pretrained:
        method = loader.loaded_method.method
        inputs = {"channels": method.space.shape[-1], "slot_size": encoder.out_size}
        networks["denoiser"] = _describe_component(config, "denoiser", method.denoiser, **inputs)
    elif not has_pytorch_port(config, "denoiser"):
        networks["denoiser"] = {"class": config.denoiser.name, "has_pytorch_port": False}
    return networks


def describe_preprocessing(loader: ModelLoader) -> dict[str, Any]:
    encoder = loader.encoder
    preprocessing = {
        "input": "RGB, scaled bilinearly to the nearest aspect ratio, from -1 to 1",
        "short_side": encoder.image_size,
        "aspect_ratios": ASPECT_RATIOS,
        "feature_grid": encoder.feature_shape[0],
    }
    if not reads_backbone_source(loader.config):
        return preprocessing
    statistics = {"backbone_mean": IMAGENET_MEAN.tolist(), "backbone_std": IMAGENET_STD.tolist()}
    return preprocessing | statistics | {"feature_dtype": encoder.storage_dtype}


def _describe_component(
    config: ConfigDict, section: str, network: nn.Module, **inputs: int
) -> dict[str, Any]:
    if not has_pytorch_port(config, section):
        return {"class": config[section].name, "has_pytorch_port": False}
    sizes = {k: v for k, v in get_field_values(network).items() if k not in EXCLUDED_FIELDS}
    return {"class": type(network).__name__, **sizes, **inputs}
