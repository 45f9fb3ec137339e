"""Stable Diffusion's UNet, VAE and noise schedule, from a directory in diffusers' layout."""

import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from ocd.models.denoisers.context import Context
from ocd.models.denoisers.unet import UNet
from ocd.models.vae import Vae
from ocd.weights.files import read_options, read_tensors, require_implemented
from ocd.weights.names import Params, convert_from_torch, make_identity_name_table

FINETUNED = re.compile(r"/attn2/to_(k|v|out\.0)/")  # CODA, section 4.2
LEGACY_VAE_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def read_unet(directory: Path, dtype: DTypeLike, remat: bool = False) -> UNet:
    path = directory / "unet/config.json"
    options = read_options(
        path,
        defaults={
            "in_channels": 4,
            "out_channels": 4,
            "block_out_channels": [320, 640, 1280, 1280],
            "down_block_types": 3 * ["CrossAttnDownBlock2D"] + ["DownBlock2D"],
            "up_block_types": ["UpBlock2D"] + 3 * ["CrossAttnUpBlock2D"],
            "layers_per_block": 2,
            "attention_head_dim": 8,  # despite its name, the number of heads
            "cross_attention_dim": 1280,
            "norm_num_groups": 32,
            "norm_eps": 1e-5,
        },
        fixed={
            "_class_name": "UNet2DConditionModel",
            "act_fn": "silu",
            "attention_type": "default",
            "conv_in_kernel": 3,
            "conv_out_kernel": 3,
            "downsample_padding": 1,
            "flip_sin_to_cos": True,
            "mid_block_scale_factor": 1,
            "mid_block_type": "UNetMidBlock2DCrossAttn",
            "resnet_out_scale_factor": 1,
            "resnet_time_scale_shift": "default",
            "time_embedding_type": "positional",
            "transformer_layers_per_block": 1,
        },
        # Our attention's softmax is always in float32.
        ignored_keys=("sample_size", "addition_embed_type_num_heads", "upcast_attention"),
    )
    has_attention = tuple(
        block_type == "CrossAttnDownBlock2D" for block_type in options["down_block_types"]
    )
    prefixes = ["CrossAttn" if enabled else "" for enabled in has_attention]
    level_count = len(has_attention)
    implied = {
        "down_block_types": [f"{prefix}DownBlock2D" for prefix in prefixes],
        "up_block_types": [f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
        "block_out_channels": (options["block_out_channels"] * level_count)[:level_count],
        "out_channels": options["in_channels"],
    }
    for key, value in implied.items():
        require_implemented(options[key] == value, path, key, options[key])
    return UNet(
        widths=tuple(options["block_out_channels"]),
        attends=has_attention,
        depth=options["layers_per_block"],
        heads=options["attention_head_dim"],
        groups=options["norm_num_groups"],
        epsilon=options["norm_eps"],
        channels=options["in_channels"],
        context_size=options["cross_attention_dim"],
        remat=remat,
        dtype=dtype,
    )


def get_unet_shapes(unet: UNet) -> Params:
    def initialize_unet() -> Any:
        latents = jnp.zeros((1, unet.input_multiple, unet.input_multiple, unet.channels))
        context = Context(jnp.zeros((1, 1, unet.context_size)), jnp.ones((1, 1), bool))
        return unet.clone(remat=False).init(jax.random.key(0), latents, jnp.zeros(1, int), context)

    return jax.eval_shape(initialize_unet)["params"]


def read_unet_params(path: Path, unet: UNet) -> Params:
    shapes = get_unet_shapes(unet)
    return convert_from_torch(
        make_identity_name_table(shapes), read_tensors(path), shapes, str(path)
    )


def split_finetuned(params: Params) -> tuple[Params, Params]:
    """Returns the cross-attention key, value and output projections, and the other parameters."""
    flat = flatten_dict(params, sep="/")
    finetuned = {path: flat.pop(path) for path in list(flat) if FINETUNED.search(path)}
    return unflatten_dict(finetuned, sep="/"), unflatten_dict(flat, sep="/")


def read_vae(directory: Path, dtype: DTypeLike) -> Vae:
    """Returns the VAE that config.json in `directory` describes."""
    path = directory / "config.json"
    options = read_options(
        path,
        defaults={
            "block_out_channels": [64],
            "down_block_types": ["DownEncoderBlock2D"],
            "up_block_types": ["UpDecoderBlock2D"],
            "layers_per_block": 1,
            "latent_channels": 4,
            "norm_num_groups": 32,
            "scaling_factor": 0.18215,
        },
        fixed={
            "_class_name": "AutoencoderKL",
            "act_fn": "silu",
            "in_channels": 3,
            "out_channels": 3,
            "mid_block_add_attention": True,
            "use_quant_conv": True,
            "use_post_quant_conv": True,
        },
        ignored_keys=("sample_size", "force_upcast"),  # force_upcast only affects float16
    )
    widths = tuple(options["block_out_channels"])
    blocks = {"down_block_types": "DownEncoderBlock2D", "up_block_types": "UpDecoderBlock2D"}
    for key, block_type in blocks.items():
        require_implemented(options[key] == len(widths) * [block_type], path, key, options[key])
    return Vae(
        widths=widths,
        depth=options["layers_per_block"],
        groups=options["norm_num_groups"],
        channels=options["latent_channels"],
        scale=options["scaling_factor"],
        dtype=dtype,
    )


def get_vae_shapes(vae: Vae) -> Params:
    image = jnp.zeros((1, vae.stride, vae.stride, 3))
    return jax.eval_shape(vae.init, jax.random.key(0), image)["params"]


def read_vae_params(path: Path, vae: Vae) -> Params:
    shapes = get_vae_shapes(vae)
    tensors = {
        ".".join(LEGACY_VAE_NAMES.get(part, part) for part in name.split(".")): tensor
        for name, tensor in read_tensors(path).items()
    }
    return convert_from_torch(make_identity_name_table(shapes), tensors, shapes, str(path))
