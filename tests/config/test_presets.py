"""The presets' values, against the papers and the CODA authors' code, and their shapes."""

import re

import jax
import numpy as np
import pytest
from clu.parameter_overview import count_parameters
from support import ROOT

from benchmarks.full_size import NETWORKS, get_frozen_shapes
from ocd.config.defaults import flatten_config
from ocd.config.loading import apply_override, load_preset
from ocd.config.validation import check_config
from ocd.method.factory import Networks, build_method
from ocd.models.backbones.vit import ViT
from ocd.weights import stable_diffusion

CODA_VALUES = {  # slots, steps, contrastive weight
    "voc": (6, 250_000, 0.05),
    "coco": (7, 500_000, 0.03),
    "movi_c": (11, 250_000, 0.05),
    "movi_e": (24, 250_000, 0.05),
}
CODA_SHARED_VALUES = {
    "batch_size": 128,
    "base": "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "latent": "vae",
    "conditioning_dropout": 0.1,
    "data": {"size": 512, "score_size": 512, "crops": 1, "flip": True},
    "backbone": {"name": "dinov2", "source": "facebook/dinov2-base", "size": 448, "components": 0},
    "slots": {"size": 768, "hidden": 768, "out_size": 0, "iterations": 3}
    | {"start": "gaussian", "bi_level": False, "init": "random"},
    "denoiser": {"name": "stable_diffusion", "finetune": True},
    "registers": {"kind": "prompt"},
    "contrastive": {"swap": 0.5, "start": 20_000, "stop_gradient": True},
    "diffusion": {"steps": 1000, "schedule": "scaled_linear", "prediction": "noise", "focus": 0}
    | {"beta_start": 0.00085, "beta_end": 0.012},
    "sampling": {"sampler": "ddim", "steps": 100, "guidance": 2},
    "optimizer": {"name": "adamw", "warmup_steps": 2500, "decay": "constant", "clip": 1}
    | {"b1": 0.9, "b2": 0.999, "weight_decay": 0.01}
    | {"learning_rate": {"slots": 2e-5, "denoiser": 2e-5}},
}
NO_REG, NO_CA = {"registers.kind": "none"}, {"denoiser.finetune": False}
NO_CO = {"contrastive.weight": 0}
VARIANTS = {
    "baseline": NO_REG | NO_CA | NO_CO,
    "ca": NO_REG | NO_CO,
    "reg": NO_CA | NO_CO,
    "co": NO_REG | NO_CA,
    "reg_co": NO_CA,
    "ca_co": NO_REG,
    "reg_ca": NO_CO,
    "no_stop_gradient": {"contrastive.stop_gradient": False},
    "fast": {"contrastive.one_in": 4},
}
TABLE_4 = {  # images per epoch, batch, epochs, slots, clusters, px, slot size; the DiT's sizes
    "clevrtex": (48_000, 8, 20, 11, 5, 256, 768, (768, 10, 12)),
    "octscenes": (147_000, 48, 15, 15, 9, 256, 384, (384, 8, 6)),
    "movi_c": (234_000, 8, 5, 11, 18, 256, 768, (768, 10, 12)),
    "movi_e": (234_000, 4, 10, 24, 18, 256, 768, (768, 10, 12)),
    "ffhq": (60_000, 12, 25, 4, 4, 256, 768, (768, 12, 6)),
    "voc": (10_582, 12, 50, 6, 0, 224, 1152, (768, 12, 12)),
    "coco": (118_287, 12, 50, 7, 0, 224, 1152, (768, 12, 12)),
}
# The keys that the papers' values above do not list. These are this project's choices, pinned as
# literals so that a changed default or recipe cannot alter a paper's preset unnoticed.
UNLISTED_VALUES = {
    "seed": 0,
    "losses": {},
    "backbone.features": "tokens",
    "slots.name": "slot_attention",
    **{f"{section}.kwargs": {} for section in ("backbone", "slots", "denoiser", "data")},
    "init_from": "",
    "fsdp": 1,
    "attention": "auto",
    "microbatches": 0,
    "remat": None,
    "wandb_project": "",
    "precision": "auto",
    "log_every": 100,
    "checkpoint_every": 2000,
    "keep_every": 50_000,
    "profile_step": 0,
    "eval_sheets": 4,
    "cache_limit_gb": 100,
    "latent_channels": 0,
    "latent_scale": 0,
    "distillation_clusters": 0,
    "distillation_margin": 0.4,
    "distillation_walk_steps": 0,
    "data": {"dir": "", "masks": "", "min_crop": 0.6, "held_out": 0.1}
    | {"train_scenes": 20_000, "val_scenes": 512},
    "backbone": {"storage": "float16", "kernels": (3, 1)},
    "slots": {"epsilon": 1e-6},
    "denoiser": {"multipliers": (1, 2, 2, 4), "position_period": 10_000},
    "registers": {"count": 0},
    "diffusion": {"focus_mean": -6, "focus_std": 2, "mask_t": 500},
    "contrastive": {"one_in": 1},
    "inference": {"resolution": 0, "refine": False},
    "concepts": {"images": 2048},
    "optimizer": {"rate_scale": 1, "decay_steps": 0},
}
CODA_UNLISTED_VALUES = {
    "eval_every": 10_000,
    "eval_images": 1500,
    "backbone": {"width": 32, "patch": 4, "multipliers": (1, 2, 2, 4), "depth": 2, "heads": 8},
    "denoiser": {"unconditional": False, "width": 64, "depth": 1, "heads": 1}
    | {"patch": 2, "mlp_ratio": 4},
    "concepts": {"count": 0},
    "optimizer": {"learning_rate": {"backbone": 1e-4}},
}
CODIT_UNLISTED_VALUES = {
    "eval_every": 5000,
    "eval_images": 1000,
    "conditioning_dropout": 0,
    "backbone": {"source": "facebook/dinov2-small", "size": 0, "components": 0},
    "slots": {"out_size": 0, "bi_level": False, "init": "random"},
    "denoiser": {"finetune": True, "unconditional": True},
    "registers": {"kind": "none"},
    "contrastive": {"weight": 0, "swap": 0.5, "start": 0, "stop_gradient": True},
    "optimizer": {"b1": 0.9, "b2": 0.999},
}
CODIT_SCHEDULES = {  # steps, warmup steps
    "clevrtex": (120_000, 2400),
    "octscenes": (45_938, 919),
    "movi_c": (146_250, 2925),
    "movi_e": (585_000, 11_700),
    "ffhq": (125_000, 2500),
    "voc": (44_092, 882),
    "coco": (492_863, 9857),
}


def flatten_tree(tree, prefix=""):
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten_tree(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def merge_values(*trees):
    """Returns the values of nested dictionaries by dotted key. A later tree takes precedence."""
    return {key: value for tree in trees for key, value in flatten_tree(tree)}


@pytest.mark.parametrize("dataset", TABLE_4)
def test_codit_preset_matches_paper_values(dataset):
    images, batch_size, epochs, slots, clusters, size, slot_size, dit = TABLE_4[dataset]
    config = load_preset(f"codit_{dataset}")[1]
    assert 0 <= config.steps * batch_size - epochs * images < batch_size
    steps, warmup_steps = CODIT_SCHEDULES[dataset]
    width, depth, heads = dit
    values = {
        "paper": f"codit_{dataset}",
        "steps": steps,
        "batch_size": batch_size,
        "latent": "vae",
        "base": "stabilityai/sd-vae-ft-mse",
        "data": {"name": dataset, "size": size, "score_size": size, "flip": False}
        | ({"crops": 0, "min_crop": 1} if dataset == "clevrtex" else {"crops": 1}),
        "backbone": {"name": "unet", "patch": 4, "width": 128, "multipliers": (1, 2, 2, 4)}
        | {"depth": 2, "heads": 8},
        "concepts": {"count": clusters},
        "slots": {"count": slots, "size": slot_size, "hidden": slot_size}
        | {"iterations": 3, "start": "gaussian"},
        "denoiser": {"name": "codit", "width": width, "depth": depth, "heads": heads}
        | {"patch": 2, "mlp_ratio": 4},
        "diffusion": {"schedule": "linear", "beta_start": 0.00085, "beta_end": 0.012}
        | {"focus": 0, "prediction": "noise", "steps": 1000},
        "sampling": {"sampler": "dpm_solver", "steps": 25, "guidance": 1},
        "optimizer": {"name": "adamw", "decay": "exponential", "weight_decay": 0.01, "clip": 1}
        | {"warmup_steps": warmup_steps}
        | {"learning_rate": {"backbone": 3e-5, "slots": 3e-5, "denoiser": 1e-4}},
    }
    expected = merge_values(UNLISTED_VALUES, CODIT_UNLISTED_VALUES, values)
    assert dict(flatten_config(config)) == expected


@pytest.mark.parametrize("dataset", CODA_VALUES)
def test_coda_preset_matches_authors_values(dataset):
    config = load_preset(f"coda_{dataset}")[1]
    slot_count, steps, contrastive_weight = CODA_VALUES[dataset]
    values = {
        "paper": f"coda_{dataset}",
        "steps": steps,
        "data": {"name": dataset},
        "slots": {"count": slot_count},
        "contrastive": {"weight": contrastive_weight},
    }
    expected = merge_values(UNLISTED_VALUES, CODA_UNLISTED_VALUES, CODA_SHARED_VALUES, values)
    assert dict(flatten_config(config)) == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_coda_variant_changes_only_its_keys(variant):
    base_values, variant_values = (
        dict(flatten_config(load_preset(f"coda_coco:{v}")[1])) for v in ("", variant)
    )
    assert variant_values.pop("paper") == f"coda_coco:{variant}"
    assert {k: v for k, v in variant_values.items() if v != base_values[k]} == VARIANTS[variant]


def test_coda_docs_list_every_variant_with_valid_flags():
    page = (ROOT / "docs/coda.md").read_text()
    commands = re.findall(r"`--config=(coda_\S+?)((?: --config\.\S+?)*)`", page)
    assert {spec.partition(":")[2] for spec, _ in commands} == {"", *VARIANTS}
    for spec, flags in commands:
        config = load_preset(spec)[1]
        for key, text in re.findall(r"--config\.(\S+)=(\S+)", flags):
            apply_override(config, key, text)
        check_config(config)


def test_full_size_unet_has_published_parameter_count():
    shapes = stable_diffusion.get_unet_shapes(NETWORKS.unet)
    finetuned, _ = stable_diffusion.split_finetuned(shapes)
    assert count_parameters(shapes) == 859_520_964
    assert (len(jax.tree.leaves(finetuned)), count_parameters(finetuned)) == (64, 31_572_160)


@pytest.mark.parametrize(
    "preset",
    [path.stem for path in sorted((ROOT / "configs").glob("*.py")) if path.stem != "finetune"]
    + [f"codit_voc:{variant}" for variant in ("unet", "dit_ca", "bo_qsa", "dino")],
)
def test_preset_shapes_are_consistent(preset):
    _, config = load_preset(preset)
    check_config(config)
    # Fewer layers than the real ones have, as tracing is slow.
    config.backbone.depth = 0
    config.denoiser.depth = int(config.denoiser.name == "transformer_decoder")
    vits = {"dinov2": NETWORKS.vit.clone(depth=1), "dino": ViT(768, 1, 12, patch=16, v2=False)}
    networks = Networks(vits.get(config.backbone.name))
    if config.latent == "vae":
        networks.vae = NETWORKS.vae.clone(depth=0)
    if config.denoiser.name == "stable_diffusion":
        networks.unet, networks.prompt_size = NETWORKS.unet.clone(depth=0), NETWORKS.prompt_size
    method = build_method(config, networks)
    images = np.zeros((2, config.data.size, config.data.size, 3), np.uint8)

    def compute_outputs(key, frozen, finetuned):
        random_inputs = method.sample_random_inputs(key, np.arange(2))
        trainable = method.init(key, finetuned)
        return method.compute_outputs(trainable, frozen, {"image": images}, random_inputs, True)

    frozen, finetuned = get_frozen_shapes(networks)
    frozen |= method.encoder.get_fitted_shapes()
    outputs = jax.eval_shape(compute_outputs, jax.random.key(0), frozen, finetuned)
    assert outputs.prediction.shape == outputs.target.shape == (2, *method.space.shape)
    assert outputs.negative_error.shape == (2,)
