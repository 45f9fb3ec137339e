"""Converts the CODA authors' config.yaml in both directions. Its targets are never imported."""

import logging
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from ml_collections import ConfigDict

from ocd.config.coda_recipe import make_paper_config
from ocd.config.defaults import flatten_config
from ocd.config.schema.constants import CLUSTER_INITIALIZATIONS
from ocd.config.validation import check_config
from ocd.errors import UserError, summarize_error
from ocd.method.components import get_field_values, list_unported_components

PIPELINE = "src.model.pipeline.DiffusionPipeline"
REGISTER_ENCODER = "src.model.encoder.RegisterSlotDiffusion"
LATENT_ENCODER = "src.model.encoder.LatentSlotDiffusion"
PLAIN_DINOV2 = {"v2": True, "registers": 0, "rope_theta": 0, "features": "tokens"}  # its fields
DINOV2 = {  # the authors' dino_id: (hub id, width)
    "dinov2_vits14": ("facebook/dinov2-small", 384),
    "dinov2_vitb14": ("facebook/dinov2-base", 768),
    "dinov2_vitl14": ("facebook/dinov2-large", 1024),
}
PATCH_SIZE = 14
IMAGE_PIXELS_PER_PATCH = 16  # a 512 px image is resized to 448 px for the backbone
REGISTER_MODES = {-2: "prompt_tail", -1: "prompt", 0: "none"}
SAMPLERS = {
    "DDIMScheduler": "ddim",
    "DDPMScheduler": "ddpm",
    "DPMSolverMultistepScheduler": "dpm_solver",
}
KEY_MAPPING = {  # the authors' key: (config key, the authors' default)
    "model_id": ("base", None),
    "training_unet_cross_attention": ("denoiser.finetune", True),
    "cfg_dropping_rate": ("conditioning_dropout", 0.0),
    "contrastive_weight": ("contrastive.weight", 0.1),
    "contrastive_sampling_rate": ("contrastive.swap", 0.5),
    "contrastive_warmup": ("contrastive.start", 20_000),
    "encoder.slot_n_iterations": ("slots.iterations", None),
    "encoder.slot_n_slots": ("slots.count", None),
    "encoder.slot_out_channels": ("slots.out_size", None),
    "encoder.slot_size": ("slots.size", None),
    "encoder.slot_mlp_hidden_size": ("slots.hidden", None),
    "encoder.slot_epsilon": ("slots.epsilon", 1e-8),
    "encoder.slot_bi_level": ("slots.bi_level", False),
}
FIXED_OPTIONS = {  # implemented for this value only
    "_target_": PIPELINE,
    "scheduler_train": "DDPMScheduler",
    "training_unet": False,
    "guidance_rescale": 0,
    "trainable_keys": [".attn2.to_k.", ".attn2.to_out.", ".attn2.to_v."],
    "encoder.dino_requires_grad": False,
    "encoder.slot_n_heads": 1,
}
# Their evaluation overrides the first two, and the rest do not change what a trained model gives.
IGNORED_KEYS = (
    *("inference_steps", "guidance_scale", "enable_xformers", "mixed_precision", "share_slot_init"),
    *("cross_attention_dim", "encoder.model_id", "encoder.dino_enable_register"),
    "encoder.dino_out_channels",
)

log = logging.getLogger(__name__)


def read_authors_config(path: Path) -> ConfigDict:
    try:
        options = dict(yaml.safe_load(path.read_bytes()))
        encoder = {f"encoder.{key}": value for key, value in options.pop("encoder").items()}
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} is not a config of CODA's pipeline ({summarize_error(error)})."
        ) from error

    # The authors' pipeline ignores unknown keyword arguments, but their encoders reject them.
    known = {*KEY_MAPPING, *FIXED_OPTIONS, *IGNORED_KEYS, "scheduler_test"}
    if unknown := [key for key in options if key not in known]:
        log.warning(
            "Warning: ignoring the unknown keys %s in %s, as the CODA authors' code does.",
            reprlib.repr(unknown),
            path,
        )
    options = {key: value for key, value in options.items() if key in known} | encoder

    def make_unsupported_error(key: str, value: Any) -> UserError:
        problem = f"lacks {key}" if value is None else f"has {key}={reprlib.repr(value)}"
        return UserError(f"{path} {problem}, which is not implemented.")

    def pop_option(key: str, value_type: type, default: Any = None, choices: Any = None) -> Any:
        value = options.pop(key, default)
        if value_type is float and type(value) in (int, str):  # PyYAML reads 1e-6 as text
            with suppress(ValueError):
                value = float(value)
        if type(value) is not value_type or (choices is not None and value not in choices):
            raise make_unsupported_error(key, value)
        return value

    config = make_paper_config("auto", slots=2, steps=0, contrastive_weight=0.0)
    value_types = {key: type(value) for key, value in flatten_config(config)}
    for key, (config_key, default) in KEY_MAPPING.items():
        config.update_from_flattened_dict(
            {config_key: pop_option(key, value_types[config_key], default)}
        )
    grid_size = pop_option("encoder.dino_sample_size", int)
    source, _ = DINOV2[pop_option("encoder.dino_id", str, choices=DINOV2)]
    config.backbone.update(source=source, size=PATCH_SIZE * grid_size, storage="float32")
    config.precision = "float32"  # as in their evaluation, whatever `mixed_precision` trained with
    config.update(paper="", data={"size": IMAGE_PIXELS_PER_PATCH * grid_size})
    config.sampling.sampler = SAMPLERS[pop_option("scheduler_test", str, choices=SAMPLERS)]
    config.sampling.guidance = config.sampling.guidance if config.conditioning_dropout else 1.0
    if pop_option("encoder.slot_learnable_slot_init", bool, False):
        config.slots.start = "learned"
    encoder_class = pop_option("encoder._target_", str, choices=(REGISTER_ENCODER, LATENT_ENCODER))
    if encoder_class == LATENT_ENCODER:
        config.registers.kind = "prompt_alone"
    else:
        mode = pop_option("encoder.num_registers", int, 0, choices=range(-2, 2**31))
        config.registers.update(kind=REGISTER_MODES.get(mode, "learned"), count=max(mode, 0))

    if not config.denoiser.finetune:
        options.pop("trainable_keys", None)
    for key, value in options.items():
        compared = sorted(value, key=repr) if isinstance(value, list) else value
        if key not in IGNORED_KEYS and (key not in FIXED_OPTIONS or compared != FIXED_OPTIONS[key]):
            raise make_unsupported_error(key, value)
    check_config(config)
    return config


def convert_to_authors_config(config: ConfigDict, backbone: Any) -> dict[str, Any] | None:
    """Returns the authors' config, or logs why their code cannot load it and returns None."""
    names = {width: name for name, (_, width) in DINOV2.items()}
    sizes = get_field_values(backbone)
    is_dinov2 = PLAIN_DINOV2.items() <= sizes.items() and sizes["width"] in names
    has_unsupported_option = (
        config.backbone.components
        or config.latent_scale
        or config.slots.start in CLUSTER_INITIALIZATIONS
    )
    if not is_dinov2 or has_unsupported_option or list_unported_components(config):
        log.warning(
            "The CODA authors' code cannot load this model, as it needs plain DINOv2-S, B or L, no "
            "components, the VAE's own scale, and Slot Attention with a Gaussian or learned "
            "initialization."
        )
        return None
    name = names[backbone.width]
    values = dict(flatten_config(config))
    registers = config.registers
    if config.backbone.source != DINOV2[name][0]:
        log.warning("The CODA authors' code will fetch Meta's %s, not use the run's copy.", name)

    learned = config.slots.start == "learned"
    flat = FIXED_OPTIONS | {key: values[config_key] for key, (config_key, _) in KEY_MAPPING.items()}
    schedulers = {sampler: scheduler for scheduler, sampler in SAMPLERS.items()}
    encoder_class = LATENT_ENCODER if registers.kind == "prompt_alone" else REGISTER_ENCODER
    flat |= {
        "scheduler_test": schedulers[config.sampling.sampler],
        "inference_steps": config.sampling.steps,
        "guidance_scale": config.sampling.guidance,
        "encoder._target_": encoder_class,
        "encoder.model_id": config.base,
        "encoder.dino_id": name,
        "encoder.dino_sample_size": (config.backbone.size or config.data.size) // PATCH_SIZE,
        "encoder.dino_out_channels": backbone.width,
        "encoder.slot_learnable_slot_init": learned,
        "encoder.slot_bi_level": config.slots.bi_level and learned,  # it changes only gradients
    }
    if registers.kind != "prompt_alone":
        modes = {kind: mode for mode, kind in REGISTER_MODES.items()}
        flat["encoder.num_registers"] = modes.get(registers.kind, registers.count)
    encoder_options = {key: flat.pop(key) for key in sorted(flat) if key.startswith("encoder.")}
    return flat | {
        "encoder": {key.removeprefix("encoder."): value for key, value in encoder_options.items()}
    }
