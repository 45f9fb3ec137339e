"""Builds an export's networks, and loads their weights from its files and pretrained parts."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ocd.errors import UserError
from ocd.pytorch.backbones import SmallCNN, ViT
from ocd.pytorch.dit import CompositionalDiT, CrossAttentionDiT
from ocd.pytorch.slot_attention import SlotAttention
from ocd.pytorch.unets import CompositionalUNet, UNetBackbone
from ocd.weights import hub, vit_names
from ocd.weights.base_files import SCHEDULER, UNET_FILES, VAE_FILES
from ocd.weights.files import read_tensors
from ocd.weights.scheduler_config import read_schedule
from ocd.weights.tables import map_same_name

NETWORKS = (
    SmallCNN,
    UNetBackbone,
    ViT,
    SlotAttention,
    CompositionalDiT,
    CompositionalUNet,
    CrossAttentionDiT,
)
Tensors = dict[str, Tensor]


def read_torch_tensors(path: Path) -> Tensors:
    return {name: torch.tensor(x) for name, x in read_tensors(path).items()}


def has_port(sizes: dict[str, Any]) -> bool:
    return sizes.get("has_pytorch_port", True)


def require_port(sizes: dict[str, Any]) -> None:
    if not has_port(sizes):
        raise UserError(
            f"{sizes['class']} has no PyTorch port. Use ocd.load, which runs it in JAX."
        )


def load_network(sizes: dict[str, Any], tensors: Tensors, prefix: str = "") -> Any:
    sizes = dict(sizes)
    classes = {model_class.__name__: model_class for model_class in NETWORKS}
    module = classes[sizes.pop("class")](**sizes)
    state_dict = {
        name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)
    }
    return _load_state(module, state_dict)


def load_frozen_backbone(sizes: dict[str, Any], source: str, pinned: dict[str, Any]) -> Any:
    directory, origin = hub.locate_files(source, vit_names.FILES, "backbone=", hub.Origin(**pinned))
    tensors, table = vit_names.read_vit_tensors(directory / origin.weights, sizes)
    renamed = {
        map_same_name(mapping.flax_path).torch_name: torch.tensor(tensors[mapping.torch_name])
        for mapping in table
    }
    return load_network(sizes, renamed).requires_grad_(False)


def load_vae(base: str, pinned: dict[str, Any]) -> Any:
    from diffusers import AutoencoderKL

    return _load_diffusers_model(AutoencoderKL, base, VAE_FILES, pinned.get("vae"))


def load_stable_diffusion(base: str, pinned: dict[str, Any], finetuned: Tensors) -> Any:
    """Returns the UNet with the `finetuned` tensors, which alone require gradients."""
    from diffusers import UNet2DConditionModel

    unet = _load_diffusers_model(UNet2DConditionModel, base, UNET_FILES, pinned.get("unet"))
    for name, parameter in _load_state(unet, unet.state_dict() | finetuned).named_parameters():
        parameter.requires_grad_(name in finetuned)
    return unet


def check_schedule(base: str, diffusion_config: dict[str, Any]) -> None:
    """Raises `UserError` if `diffusion_config` differs from the noise schedule of `base`.

    An export that was made without its base assumes Stable Diffusion 1.5's noise schedule.
    """
    directory, _ = hub.locate_files(base, [hub.File(SCHEDULER)], "base=")
    for key, expected in read_schedule(directory).items():
        if diffusion_config[key] != expected:
            raise UserError(
                f"The export has diffusion.{key}={diffusion_config[key]!r}, but {base} has "
                f"{expected!r}. Export the model again with --base."
            )


def _load_diffusers_model(model_class: Any, base: str, files: list[hub.File], pinned: Any) -> Any:
    directory, origin = hub.locate_files(base, files, "base=", pinned and hub.Origin(**pinned))
    variant = "fp16" if ".fp16." in origin.weights else None
    model_directory = (directory / origin.weights).parent
    model = model_class.from_pretrained(model_directory, variant=variant, use_safetensors=True)
    return model.float().requires_grad_(False)


def _load_state(module: nn.Module, tensors: Tensors) -> Any:
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:  # it names the missing, extra and misshapen tensors
        raise UserError(f"The export's tensors do not fit its config. {error}") from error
    return module
