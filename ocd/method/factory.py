"""Builds a config's `Encoder` and `Method` around the pretrained networks, and checks sizes."""

from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float
from ml_collections import ConfigDict

from ocd.config.components import is_import_path
from ocd.config.schema.constants import CLUSTER_INITIALIZATIONS
from ocd.config.validation import check_range, require_condition
from ocd.diffusion import schedules
from ocd.diffusion.samplers import SchedulerOptions
from ocd.method import contracts
from ocd.method.components import (
    build_component,
    describe_component,
    get_decoder_traits,
    get_field_values,
    is_backbone_frozen,
    is_slot_attention,
)
from ocd.method.encoder import Encoder
from ocd.method.latent_space import LatentSpace
from ocd.method.losses.contrastive import Contrastive
from ocd.method.losses.terms import build_loss_terms
from ocd.method.method import Method
from ocd.models.backbones.vit import ViT
from ocd.models.denoisers.unet import UNet
from ocd.models.slot_attention import SlotAttention
from ocd.models.vae import Vae


@dataclass
class Networks:
    """The pretrained networks that a config uses, without their weights."""

    vit: ViT | None = None
    vae: Vae | None = None
    unet: UNet | None = None
    prompt_size: int | None = None  # the text encoder's width
    scheduler_options: SchedulerOptions | None = None  # the UNet's scheduler options


def get_compute_dtype(config: ConfigDict) -> DTypeLike:
    if config.precision == "auto":
        return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    return jnp.dtype(config.precision)


def build_backbone(
    config: ConfigDict, vit: ViT | None = None, attention_implementation: str = "xla"
) -> Any:
    """Returns the backbone. `vit` has the sizes that `backbone.source` gives a pretrained ViT."""
    settings = get_field_values(vit) if vit else {"dtype": get_compute_dtype(config)}
    settings["attention_implementation"] = attention_implementation
    return build_component(config, "backbone", **settings)


def check_vit_family(config: ConfigDict, vit: ViT) -> None:
    actual_name = vit.family
    require_condition(
        actual_name == config.backbone.name or is_import_path(config.backbone.name),
        f"backbone.name is {config.backbone.name}, but {config.backbone.source} is a {actual_name} "
        f"model. Change backbone.source, or add --config.backbone.name={actual_name}.",
    )


def get_backbone_size(config: ConfigDict) -> int:
    return (is_backbone_frozen(config) and config.backbone.size) or config.data.size


def build_encoder(
    config: ConfigDict, networks: Networks, attention_implementation: str = "xla"
) -> Encoder:
    slots = config.slots
    dtype = get_compute_dtype(config)
    out_size = _resolve_slot_out_size(config, networks)
    backbone = build_backbone(config, networks.vit, attention_implementation)
    backbone_size = get_backbone_size(config)
    input_multiple, backbone_shape = _measure_backbone(config, backbone, backbone_size)
    check_range("backbone.components", config.backbone.components, 0, backbone_shape[-1])
    encoder = Encoder(
        image_size=config.data.size,
        backbone=backbone,
        trains_backbone=not is_backbone_frozen(config),
        backbone_size=backbone_size,
        input_multiple=input_multiple,
        backbone_shape=backbone_shape,
        storage_dtype=config.backbone.storage,
        pca_component_count=config.backbone.components,
        slot_attention=build_component(config, "slots", out_size=out_size, dtype=dtype),
        slot_count=slots.count,
        slot_size=slots.size,
        state_size=slots.size,
        out_size=out_size,
        k_means_init=slots.init == "k_means" and is_slot_attention(config),
        dtype=dtype,
    )
    channels = encoder.feature_shape[-1]
    require_condition(
        not encoder.k_means_init or channels == slots.size == out_size,
        f"slots.init=k_means needs slots.size and slots.out_size to equal the number of feature "
        f"channels, {channels}.",
    )
    require_condition(
        slots.start not in CLUSTER_INITIALIZATIONS
        or not is_slot_attention(config)
        or channels == slots.size,
        f"slots.start={slots.start} needs slots.size to equal the number of feature channels, "
        f"{channels}.",
    )
    if type(encoder.slot_attention) is not SlotAttention:
        state_size = contracts.trace_slot_module(encoder, describe_component(config, "slots"))
        encoder = replace(encoder, state_size=state_size)
    return encoder


def build_method(
    config: ConfigDict, networks: Networks, attention_implementation: str = "xla"
) -> Method:
    diffusion = config.diffusion
    registers = config.registers
    traits = get_decoder_traits(config)
    encoder = build_encoder(config, networks, attention_implementation)
    space = _build_latent_space(config, encoder, networks.vae)
    alphas_cumprod = get_alphas_cumprod(config)
    method = Method(
        encoder=encoder,
        space=space,
        denoiser=_build_decoder(config, networks.unet, space, attention_implementation),
        decoder_traits=traits,
        attention_implementation=attention_implementation,
        loss_terms=build_loss_terms(config, traits.is_denoiser),
        as_registers=registers.kind not in ("none", "prompt_alone"),
        slots_replace_registers=registers.kind == "prompt_tail",
        learned_tokens=count_learned_tokens(config),
        dropout=config.conditioning_dropout,
        contrastive=Contrastive(**config.contrastive),
        prediction=diffusion.prediction,
        alphas_cumprod=alphas_cumprod,
        t_probabilities=schedules.compute_timestep_probabilities(
            alphas_cumprod, diffusion.focus, diffusion.focus_mean, diffusion.focus_std
        ),
        mask_t=diffusion.mask_t,
        scheduler_options=networks.scheduler_options
        or SchedulerOptions(clip_sample=config.latent == "pixels"),
    )
    if is_import_path(config.denoiser.name):  # tracing a large built-in decoder takes seconds
        contracts.check_decoder(method, describe_component(config, "denoiser"))
    for key, term in config.losses.items():
        contracts.check_loss_term(method, key, f"losses.{key}.name={term['name']}")
    return method


def get_alphas_cumprod(config: ConfigDict) -> Float[np.ndarray, " t"]:
    diffusion = config.diffusion
    return schedules.compute_alphas_cumprod(
        diffusion.schedule, diffusion.steps, diffusion.beta_start, diffusion.beta_end
    )


def count_learned_tokens(config: ConfigDict) -> int:
    """Returns the number of learned unconditional tokens; `slots.count` without registers."""
    if not get_decoder_traits(config).uses_context:
        return 0
    return config.slots.count if config.registers.kind == "none" else config.registers.count


def _resolve_slot_out_size(config: ConfigDict, networks: Networks) -> int:
    constraints = {
        "slots.out_size": config.slots.out_size,
        "the UNet's cross_attention_dim": networks.unet and networks.unet.context_size,
        "the text encoder's hidden_size": networks.prompt_size,
    }
    sizes = {name: size for name, size in constraints.items() if size}
    require_condition(
        len(set(sizes.values())) <= 1,
        f"These must be equal: {', '.join(f'{name} ({size})' for name, size in sizes.items())}. "
        "With slots.out_size=0 the slots take the base model's size.",
    )
    return next(iter(sizes.values()), config.slots.size)


def _measure_backbone(
    config: ConfigDict, backbone: nn.Module, size: int
) -> tuple[int, tuple[int, int, int]]:
    """Returns the number that must divide the input's size, and the shape of the features."""
    multiple = (
        backbone.patch if isinstance(backbone, ViT) else getattr(backbone, "input_multiple", None)
    )
    remedy = "Change data.size" + (", or set backbone.size" if is_backbone_frozen(config) else "")
    require_condition(
        size % (multiple or 1) == 0,
        f"The backbone's input size, {size} px, is not a multiple of its stride, {multiple} px. "
        f"{remedy}.",
    )
    if type(backbone) is ViT:  # tracing it would delay every command
        return backbone.patch, (size // backbone.patch, size // backbone.patch, backbone.channels)
    shape = contracts.trace_backbone(backbone, describe_component(config, "backbone"), size)
    return multiple or (size // shape[0] if size % shape[0] == 0 else 1), shape


def _build_latent_space(config: ConfigDict, encoder: Encoder, vae: Vae | None) -> LatentSpace:
    latent_size = config.data.size
    channels = 3
    if vae:
        require_condition(
            latent_size % vae.stride == 0,
            f"data.size ({latent_size}) must be a multiple of the VAE's stride, {vae.stride}.",
        )
        vae = vae.clone(scale=config.latent_scale or vae.scale)
        latent_size //= vae.stride
        channels = vae.channels
    elif config.latent == "features":
        latent_size, _, feature_channels = encoder.feature_shape
        check_range("latent_channels", config.latent_channels, 0, feature_channels)
        channels = config.latent_channels or feature_channels
    return LatentSpace(config.latent, (latent_size, latent_size, channels), vae)


def _build_decoder(
    config: ConfigDict, unet: UNet | None, space: LatentSpace, attention_implementation: str
) -> nn.Module:
    latent_size, _, channels = space.shape
    settings = {"dtype": get_compute_dtype(config), "remat": config.remat}
    if unet:
        require_condition(
            channels == unet.channels,
            f"The base's UNet takes {unet.channels} channels, but its VAE gives {channels}.",
        )
        settings = get_field_values(unet)
    settings |= {"output_shape": space.shape, "attention_implementation": attention_implementation}
    decoder = build_component(config, "denoiser", **settings)
    multiple = getattr(decoder, "input_multiple", 1)
    require_condition(
        latent_size % multiple == 0,
        f"The latent size ({latent_size}) must be a multiple of the decoder's stride, {multiple}. "
        "Change data.size, or a DiT's denoiser.patch.",
    )
    return decoder
