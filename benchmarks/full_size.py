"""The pretrained networks at the paper's size, without their files."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from ocd.method.encoder import Batch
from ocd.method.factory import Networks, build_method, get_compute_dtype
from ocd.method.method import Method, Params
from ocd.models.backbones.vit import ViT
from ocd.models.denoisers.unet import UNet
from ocd.models.layers import get_frozen_dtype
from ocd.models.vae import Vae
from ocd.training.optimizer import make_optimizer
from ocd.training.step import TrainState, init_state
from ocd.weights import stable_diffusion

REGISTER_COUNT = 77
NETWORKS = Networks(
    vit=ViT(width=768, depth=12, heads=12),
    vae=Vae(widths=(128, 256, 512, 512), depth=2, groups=32, channels=4, scale=0.18215),
    unet=UNet(
        widths=(320, 640, 1280, 1280),
        attends=(True, True, True, False),
        depth=2,
        heads=8,
        groups=32,
        epsilon=1e-5,
        channels=4,
        context_size=768,
    ),
    prompt_size=768,
)


def make_full_networks(config: ConfigDict) -> Networks:
    """Returns the networks of a paper's preset, at its precision."""
    assert NETWORKS.vit and NETWORKS.vae and NETWORKS.unet
    dtype = get_compute_dtype(config)
    networks = Networks(vae=NETWORKS.vae.clone(dtype=dtype))
    if config.denoiser.name == "stable_diffusion":
        networks.unet = NETWORKS.unet.clone(dtype=dtype, remat=bool(config.remat))
        networks.vit = NETWORKS.vit.clone(dtype=dtype)
        networks.prompt_size = NETWORKS.prompt_size
    return networks


def get_frozen_shapes(networks: Networks) -> tuple[Params, Params]:
    """Returns the shapes of `ModelComponents.pretrained` and `ModelComponents.finetuned`."""
    frozen: Params = {}
    finetuned: Params = {}
    if vit := networks.vit:
        image = np.zeros((1, vit.patch, vit.patch, 3), np.float32)
        frozen["backbone"] = jax.eval_shape(vit.init, jax.random.key(0), image)["params"]
    if networks.vae:
        frozen["vae"] = stable_diffusion.get_vae_shapes(networks.vae)
    if networks.prompt_size:
        frozen["registers"] = jax.ShapeDtypeStruct(
            (1, REGISTER_COUNT, networks.prompt_size), "float32"
        )
    if networks.unet:
        shapes = stable_diffusion.get_unet_shapes(networks.unet)
        finetuned, frozen["denoiser"] = stable_diffusion.split_finetuned(shapes)
    return frozen, finetuned


def build_abstract_method(
    config: ConfigDict, attention_implementation: str
) -> tuple[Method, TrainState, Params]:
    """Returns the method in bfloat16, and the shapes of its state and frozen tree."""
    config.precision = "bfloat16"
    networks = make_full_networks(config)
    method = build_method(config, networks, attention_implementation)
    frozen, finetuned = get_frozen_shapes(networks)
    init = partial(init_state, method, make_optimizer(config.optimizer), jax.random.key(0))
    frozen = jax.tree.map_with_path(
        lambda path, leaf: leaf.update(dtype=get_frozen_dtype(path, jnp.bfloat16)), frozen
    )
    return method, jax.eval_shape(init, finetuned), frozen


def make_abstract_batch(config: ConfigDict, batch_size: int) -> Batch:
    size = config.data.size
    return {"image": jax.ShapeDtypeStruct((batch_size, size, size, 3), np.uint8)}


def make_training_batch(config: ConfigDict, method: Method) -> Batch:
    """Returns a run's batch shapes. The VAE's moments are cached unless the crops are random."""
    batch = make_abstract_batch(config, config.batch_size)
    if config.data.crops:
        height, width, channels = method.space.shape
        shape = (config.batch_size, height, width, 2 * channels)
        batch["moments"] = jax.ShapeDtypeStruct(shape, np.float32)
    return batch
