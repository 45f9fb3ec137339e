"""The keys of the latent space and the networks."""

import math

from ocd.config.built_in import BACKBONES, DECODERS, SLOT_MODULES
from ocd.config.schema.constants import (
    CLUSTER_INITIALIZATIONS,
    MAX_DEPTH,
    MAX_SLOTS,
    MAX_WIDTH,
    PROMPT_REGISTERS,
)
from ocd.config.schema.key import ConfigKey

MODEL_KEYS = (
    ConfigKey(
        "latent",
        "pixels",
        "What is denoised: pixels, a frozen backbone's features, or a VAE's latents.",
        choices=("pixels", "features", "vae"),
        inherited=True,
    ),
    ConfigKey(
        "latent_channels",
        0,
        "The number of leading channels that `latent=features` denoises, or 0 for all.",
        range=(0, math.inf),
        inherited=True,
    ),
    ConfigKey(
        "latent_scale",
        0.0,
        "The scaling factor of the latents with `latent=vae`, or 0 for the VAE's own.",
        range=(0, math.inf),
        inherited=True,
    ),
    ConfigKey(
        "base",
        "stable-diffusion-v1-5/stable-diffusion-v1-5",
        "The hub id or directory of Stable Diffusion (for its UNet, VAE and empty prompt) or of a "
        "VAE alone.",
        inherited=True,
        resumable=True,
    ),
    ConfigKey(
        "backbone.name",
        "dinov2",
        "The backbone: `dino`, `dinov2` and `dinov3` are frozen, and `cnn` and `unet` are trained.",
        choices=tuple(BACKBONES),
        importable=True,
        inherited=True,
    ),
    ConfigKey(
        "backbone.kwargs", {}, "More keyword arguments of the backbone's class.", inherited=True
    ),
    ConfigKey(
        "backbone.source",
        "facebook/dinov2-small",
        "The hub id or directory of a frozen backbone.",
        inherited=True,
        resumable=True,
    ),
    ConfigKey(
        "backbone.features",
        "tokens",
        "The features of a frozen backbone, concatenated if separated by commas: `tokens` after "
        "the final norm, `keys` of the last block's attention, and `tokens:N` (without that norm) "
        "or `keys:N` of block N, which counts from 1.",
        inherited=True,
    ),
    ConfigKey(
        "backbone.size",
        0,
        "The size to which images are resized for a frozen backbone, or 0 for `data.size`.",
        range=(0, 4096),
        inherited=True,
    ),
    ConfigKey(
        "backbone.storage",
        "float16",
        "The type to which a frozen backbone's features are rounded, cached or not.",
        choices=("float16", "float32"),
        inherited=True,
    ),
    ConfigKey(
        "backbone.components",
        0,
        "The number of principal components kept of a frozen backbone's features, or 0 for no "
        "projection.",
        range=(0, math.inf),
        inherited=True,
    ),
    ConfigKey(
        "backbone.width",
        32,
        "The channel count of a trained backbone.",
        range=(1, MAX_WIDTH),
        inherited=True,
    ),
    ConfigKey(
        "backbone.kernels",
        (3, 1),
        "The kernel size of each layer of the `cnn` backbone.",
        range=(1, 255),
        inherited=True,
    ),
    ConfigKey(
        "backbone.patch",
        4,
        "The stride of the `unet` backbone's first convolution.",
        inherited=True,
    ),
    ConfigKey(
        "backbone.multipliers",
        (1, 2, 2, 4),
        "The factor on `backbone.width` at each level of the `unet` backbone.",
        range=(1, 256),
        inherited=True,
    ),
    ConfigKey(
        "backbone.depth",
        2,
        "The number of residual blocks per level of the `unet` backbone.",
        range=(1, MAX_DEPTH),
        inherited=True,
    ),
    ConfigKey(
        "backbone.heads",
        8,
        "The number of attention heads in the `unet` backbone's middle block.",
        inherited=True,
    ),
    ConfigKey(
        "slots.name",
        "slot_attention",
        "The slot module.",
        choices=tuple(SLOT_MODULES),
        importable=True,
        inherited=True,
    ),
    ConfigKey(
        "slots.kwargs", {}, "More keyword arguments of the slot module's class.", inherited=True
    ),
    ConfigKey(
        "slots.count", 7, "The number of slots per image.", range=(2, MAX_SLOTS), inherited=True
    ),
    ConfigKey(
        "slots.size",
        64,
        "The size of a slot inside Slot Attention.",
        range=(1, MAX_WIDTH),
        inherited=True,
    ),
    ConfigKey(
        "slots.hidden",
        128,
        "The hidden size of Slot Attention's MLP.",
        range=(1, MAX_WIDTH),
        inherited=True,
    ),
    ConfigKey(
        "slots.out_size",
        64,
        "The size of an output slot, or 0 to take it from `base`, or else from `slots.size`.",
        range=(0, MAX_WIDTH),
        inherited=True,
    ),
    ConfigKey(
        "slots.iterations",
        3,
        "The number of Slot Attention iterations.",
        range=(1, MAX_DEPTH),
        inherited=True,
    ),
    ConfigKey(
        "slots.epsilon",
        1e-6,
        "The constant added to the attention weights before the weighted mean.",
        inherited=True,
    ),
    ConfigKey(
        "slots.start",
        "gaussian",
        "The initial slots: Gaussian samples, learned vectors, or the cluster means of the "
        "image's features, which `random_walk` clusters by where walks from them end.",
        choices=("gaussian", "learned", *CLUSTER_INITIALIZATIONS),
        inherited=True,
    ),
    ConfigKey(
        "slots.bi_level",
        False,
        "Whether only the last iteration has a gradient, which with `slots.start=learned` is "
        "BO-QSA.",
        inherited=True,
    ),
    ConfigKey(
        "slots.init",
        "random",
        "How Slot Attention's weights are initialized.",
        choices=("random", "k_means"),
        inherited=True,
    ),
    ConfigKey(
        "denoiser.name",
        "codit",
        "The decoder: a denoiser, or a network that reconstructs its target from the slots alone.",
        choices=tuple(DECODERS),
        importable=True,
        inherited=True,
    ),
    ConfigKey(
        "denoiser.kwargs", {}, "More keyword arguments of the decoder's class.", inherited=True
    ),
    ConfigKey(
        "denoiser.finetune",
        True,
        "Whether `stable_diffusion` trains its cross-attention's key, value and output "
        "projections.",
        inherited=True,
    ),
    ConfigKey(
        "denoiser.unconditional",
        False,
        "Whether `codit` or `codit_unet` trains a second denoiser without slots, for guidance.",
        inherited=True,
    ),
    ConfigKey(
        "denoiser.width",
        64,
        "The channel count of any denoiser but `stable_diffusion`.",
        range=(1, MAX_WIDTH),
        inherited=True,
    ),
    ConfigKey(
        "denoiser.depth",
        1,
        "The number of blocks of a DiT, or of residual blocks per level of `codit_unet`.",
        range=(1, MAX_DEPTH),
        inherited=True,
    ),
    ConfigKey(
        "denoiser.heads",
        1,
        "The number of attention heads of any denoiser but `stable_diffusion`.",
        inherited=True,
    ),
    ConfigKey(
        "denoiser.multipliers",
        (1, 2, 2, 4),
        "The factor on `denoiser.width` at each level of `codit_unet`.",
        range=(1, 256),
        inherited=True,
    ),
    ConfigKey("denoiser.patch", 2, "The patch size of a DiT.", inherited=True),
    ConfigKey(
        "denoiser.mlp_ratio",
        4,
        "The hidden size of a DiT's MLP, as a multiple of `denoiser.width`.",
        range=(1, 256),
        inherited=True,
    ),
    ConfigKey(
        "denoiser.position_period",
        10_000.0,
        "The maximum period of a DiT's position embedding, which should be lower for a small grid.",
        inherited=True,
    ),
    ConfigKey(
        "registers.kind",
        "none",
        "The register tokens: learned, or the empty prompt's embedding, whose first tokens the "
        "slots replace with `prompt_tail`, and which is used only without slots with "
        "`prompt_alone`.",
        choices=("none", "learned", *PROMPT_REGISTERS),
        inherited=True,
    ),
    ConfigKey(
        "registers.count",
        0,
        "The number of registers with `registers.kind=learned`.",
        range=(0, 4096),
        inherited=True,
    ),
)
