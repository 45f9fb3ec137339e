"""Checks a config against what its components declare, before any weights are read."""

import math

from ml_collections import ConfigDict

from ocd.config.validation import require_condition
from ocd.method.components import (
    describe_component,
    get_component_class,
    get_decoder_traits,
    is_backbone_frozen,
    is_slot_attention,
    reads_backbone_source,
)


def check_components(config: ConfigDict) -> None:
    check_encoder_config(config)
    check_decoder_config(config)


def check_encoder_config(config: ConfigDict) -> None:
    is_frozen = is_backbone_frozen(config)
    _check_heads(config, "backbone")
    require_condition(
        is_frozen or (config.latent != "features" and not config.backbone.components),
        "latent=features and backbone.components need a frozen backbone, since a trained one's "
        "features keep changing. Use backbone.name=dinov2, or latent=pixels with no components.",
    )
    require_condition(
        reads_backbone_source(config) or config.backbone.features == "tokens",
        f"backbone.features={config.backbone.features} needs a pretrained ViT, not "
        f"{describe_component(config, 'backbone')}. Set backbone.features=tokens.",
    )
    require_condition(
        not config.distillation_clusters or is_slot_attention(config),
        f"Self-distillation trains Slot Attention's input layers, which "
        f"{describe_component(config, 'slots')} lacks. Set distillation_clusters=0.",
    )
    require_condition(
        not config.distillation_clusters
        or (
            is_frozen
            and config.slots.init == "k_means"
            and config.data.flip
            and not config.contrastive.weight
        ),
        "Self-distillation needs a frozen backbone, slots.init=k_means, data.flip=true and no "
        "contrastive term. Set those, or distillation_clusters=0.",
    )


def check_decoder_config(config: ConfigDict) -> None:
    traits = get_decoder_traits(config)
    name = config.denoiser.name
    _check_heads(config, "denoiser")
    if config.denoiser.unconditional:
        remedy = "Set denoiser.unconditional=false."
        require_condition(
            traits.is_denoiser, f"{name} is not a denoiser, so it has no guidance. {remedy}"
        )
        require_condition(
            not traits.uses_context,
            f"{name} is its own unconditional model, given conditioning_dropout. {remedy}",
        )
    require_condition(
        traits.uses_context
        or (config.registers.kind == "none" and not config.conditioning_dropout),
        "Registers and conditioning_dropout need a denoiser with cross-attention. Use "
        "denoiser.name=cross_attention_dit, or registers.kind=none and no dropout.",
    )
    require_condition(
        not traits.is_pretrained or config.latent == "vae",
        "Stable Diffusion denoises its VAE's latents. Set latent=vae.",
    )
    require_condition(
        traits.is_pretrained or config.denoiser.finetune,
        f"denoiser.finetune=false is for stable_diffusion: {name} has no pretrained weights.",
    )


def _check_heads(config: ConfigDict, section: str) -> None:
    """Checks `width` against `heads`, for a class that takes its width and heads from them."""
    component_class = get_component_class(config, section)
    if not hasattr(component_class, "read_config"):
        return
    arguments = component_class.read_config(config[section])
    if "heads" in arguments and arguments.keys() & {"width", "widths"}:
        width, heads = config[section].width, config[section].heads
        require_condition(
            width % math.lcm(4, heads) == 0,
            f"{section}.width ({width}) must be a multiple of 4 and of {section}.heads ({heads}).",
        )
