"""Loads a config's `Encoder` or complete `Method`, with its pretrained weights."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from ocd.config.components import keep_traceback
from ocd.config.validation import PROMPT_REGISTERS, require_condition
from ocd.diffusion.samplers import SchedulerOptions
from ocd.method.compatibility import check_decoder_config, check_encoder_config
from ocd.method.components import (
    describe_component,
    get_decoder_traits,
    loads_own_weights,
    reads_backbone_source,
)
from ocd.method.encoder import Encoder, init_params
from ocd.method.factory import (
    Networks,
    build_backbone,
    build_encoder,
    build_method,
    check_vit_family,
    get_backbone_size,
    get_compute_dtype,
)
from ocd.method.method import Method, Params
from ocd.models.attention.selection import select_attention_implementation
from ocd.models.backbones.vit import ViT
from ocd.models.layers import cast_frozen_params
from ocd.outputs.hashing import hash_arrays
from ocd.weights import (
    base_files,
    empty_prompt,
    hub,
    scheduler_config,
    stable_diffusion,
    vit,
    vit_names,
)
from ocd.weights.names import check_shapes

Sources = dict[str, dict[str, Any]]  # each pretrained part's `hub.Origin`, as JSON
ReadParams = Callable[[Params], Params]  # from shapes to arrays
BASE_FLAGS = "--config.base or --base"


@dataclass(frozen=True)
class ModelComponents:
    method: Method
    pretrained: Params  # the frozen tree, without the parameters fitted to the data
    finetuned: Params  # initial values of the pretrained denoiser's trainable weights
    sources: Sources


@dataclass(frozen=True)
class PretrainedBackbone:
    """A frozen backbone. All fields are empty if the config trains its backbone."""

    network: ViT | None = None  # None unless it is read from `backbone.source`
    pretrained: Params = field(default_factory=dict)  # its part of the frozen tree
    sources: Sources = field(default_factory=dict)


@dataclass(frozen=True)
class EncoderComponents:
    encoder: Encoder
    backbone: PretrainedBackbone


@dataclass
class PartFinder:
    """Finds each pretrained part's directory and weights file, and records its origin."""

    config: ConfigDict
    pinned: Sources | None
    sources: Sources = field(default_factory=dict)

    def __call__(self, part: str, files: Sequence[hub.File]) -> tuple[Path, Path]:
        source = self.config.base
        flags = BASE_FLAGS
        if part == "backbone":
            source = self.config.backbone.source
            flags = "--config.backbone.source or --backbone"
        directory, origin = hub.locate_files(source, files, flags, self._get_pinned_origin(part))
        self.sources[part] = asdict(origin)
        return directory, directory / origin.weights

    def find_unet_directory(self, filename: str) -> Path:
        """Returns the base's directory with `filename` in it. No weights are fetched or hashed."""
        pinned = self._get_pinned_origin("unet")
        return hub.find_files(self.config.base, [hub.File(filename)], BASE_FLAGS, pinned).directory

    def _get_pinned_origin(self, part: str) -> hub.Origin | None:
        return hub.Origin(**self.pinned[part]) if self.pinned and part in self.pinned else None


def load_encoder_components(
    config: ConfigDict, pinned: Sources, read_exported_params: ReadParams | None = None
) -> EncoderComponents:
    """Loads a run's encoder and frozen backbone, without reading Stable Diffusion.

    `read_exported_params` replaces a backbone's `load_pretrained_params`, for an export.
    """
    backbone = _load_backbone(config, pinned, read_exported_params)
    encoder = build_encoder(
        config, Networks(backbone.network), select_attention_implementation(config.attention)
    )
    return EncoderComponents(encoder, backbone)


def load_components(
    config: ConfigDict,
    pinned: Sources | None = None,
    prompt: Any = None,
    backbone: PretrainedBackbone | None = None,
) -> ModelComponents:
    """Builds the config's `Method` and loads its pretrained weights.

    `pinned`, from a checkpoint, selects the exact weights that a run was trained with. `prompt`
    (the empty prompt's embedding) and `backbone` are read from disk only if they are None.
    """
    check_decoder_config(config)
    backbone = backbone or _load_backbone(config, pinned)
    find_part = PartFinder(config, pinned, dict(backbone.sources))
    dtype = get_compute_dtype(config)
    networks = Networks(backbone.network)
    pretrained = dict(backbone.pretrained)
    finetuned: Params = {}
    if config.registers.kind in PROMPT_REGISTERS:
        if prompt is None:
            prompt = empty_prompt.read_embedding(*find_part("prompt", empty_prompt.FILES))
        pretrained["registers"] = jnp.asarray(prompt, jnp.float32)
        networks.prompt_size = pretrained["registers"].shape[-1]
    if config.latent == "vae":
        _, weights = find_part("vae", base_files.VAE_FILES)
        networks.vae = vae = stable_diffusion.read_vae(weights.parent, dtype)
        pretrained["vae"] = cast_frozen_params(
            stable_diffusion.read_vae_params(weights, vae), dtype
        )
    if get_decoder_traits(config).is_pretrained:
        directory, weights = find_part("unet", base_files.UNET_FILES)
        _check_schedule(config, scheduler_config.read_schedule(directory))
        networks.scheduler_options = SchedulerOptions(**scheduler_config.read_spacing(directory))
        networks.unet = stable_diffusion.read_unet(directory, dtype, config.remat)
        params = stable_diffusion.read_unet_params(weights, networks.unet)
        if config.denoiser.finetune:
            finetuned, params = stable_diffusion.split_finetuned(params)
        pretrained["denoiser"] = cast_frozen_params(params, dtype)
    method = build_method(config, networks, select_attention_implementation(config.attention))
    return ModelComponents(
        method, pretrained, cast_frozen_params(finetuned, jnp.float32), find_part.sources
    )


def _load_backbone(
    config: ConfigDict, pinned: Sources | None, read_exported_params: ReadParams | None = None
) -> PretrainedBackbone:
    check_encoder_config(config)
    if reads_backbone_source(config):
        return _load_vit(config, pinned)
    if loads_own_weights(config):
        return _load_own_weights(config, pinned, read_exported_params)
    return PretrainedBackbone()


def _load_own_weights(
    config: ConfigDict, pinned: Sources | None, read_exported_params: ReadParams | None
) -> PretrainedBackbone:
    """Loads a backbone that has `load_pretrained_params`. A run records their checksum."""
    backbone = build_backbone(config)
    description = f"load_pretrained_params() of {describe_component(config, 'backbone')}"
    size = get_backbone_size(config)
    shapes = jax.eval_shape(
        lambda: init_params(backbone, jax.random.key(0), jnp.zeros((1, size, size, 3)))
    )
    with keep_traceback(description):
        params = (
            read_exported_params(shapes)
            if read_exported_params
            else backbone.load_pretrained_params()
        )
    params = jax.tree.map(jnp.float32, params)
    check_shapes(params, shapes, description)
    origin = {"source": config.backbone.name, "sha256": hash_arrays(params)}
    require_condition(
        not pinned or pinned.get("backbone", origin)["sha256"] == origin["sha256"],
        f"{description} returns other weights than the model was trained with. Restore them.",
    )
    return PretrainedBackbone(None, {"backbone": params}, {"backbone": origin})


def _load_vit(config: ConfigDict, pinned: Sources | None) -> PretrainedBackbone:
    find_part = PartFinder(config, pinned)
    directory, weights = find_part("backbone", vit_names.FILES)
    network = vit.read_network(directory, get_compute_dtype(config), config.backbone.features)
    check_vit_family(config, network)
    params = cast_frozen_params(vit.read_params(weights, network), network.dtype)
    return PretrainedBackbone(network, {"backbone": params}, find_part.sources)


def _check_schedule(config: ConfigDict, schedule: dict[str, Any]) -> None:
    flags = [
        f"--config.diffusion.{key}={value}"
        for key, value in schedule.items()
        if config.diffusion[key] != value
    ]
    require_condition(
        not flags,
        f"{config.base} was trained on another diffusion process than the config's. To use its "
        f"own, add {' '.join(flags)}.",
    )
