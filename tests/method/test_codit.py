"""CODiT's networks against diffusers and transformers, and its training."""

import json
from functools import partial

import jax
import numpy as np
import pytest
import torch
from diffusers import UNet2DModel
from diffusers.models.attention import BasicTransformerBlock
from hypothesis import given
from hypothesis import strategies as st
from oracles import compute_dino_error, to_channels_first, to_channels_last
from safetensors.numpy import load_file, save_file
from support import (
    compute_relative_error,
    make_codit_config,
    make_image,
    make_tiny_config,
    perturb_params,
    read_metrics,
    sample_normal,
)
from transformers import ViTConfig, ViTModel

import ocd
from ocd import UserError
from ocd.data.transforms import sample_crop
from ocd.method.pretrained import load_components
from ocd.models.denoisers import dit
from ocd.models.denoisers.codit import CompositionalDiT
from ocd.models.layers import apply_params
from ocd.models.plain_unet import CompositionalUNet, UNetBackbone
from ocd.training.optimizer import make_optimizer
from ocd.weights import vit
from ocd.weights.names import convert_from_torch, make_identity_name_table
from ocd.weights.tables import map_linear

KEY = jax.random.key(0)


def randomize_parameters(module):
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).eval().parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return module


def get_tensors(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def test_dit_block_matches_diffusers():
    options = {"norm_type": "ada_norm_zero", "norm_elementwise_affine": False, "norm_eps": 1e-6}
    options |= {"activation_fn": "gelu-approximate", "attention_bias": True}
    torch_block = randomize_parameters(
        BasicTransformerBlock(16, 2, 8, num_embeds_ada_norm=5, **options)
    )
    x = torch.tensor(sample_normal(2, 6, 16))
    t = torch.tensor([3, 700])
    label = torch.tensor([1, 4])
    condition = torch_block.norm1.emb(t, label, torch.float32).numpy()

    names = {"query": "attn1.to_q", "key": "attn1.to_k", "value": "attn1.to_v"}
    names |= {"out": "attn1.to_out.0", "mlp_in": "ff.net.0.proj", "mlp_out": "ff.net.2"}
    names["modulation/linear"] = "norm1.linear"
    block = dit.Block(heads=2, mlp_ratio=4, dtype=np.float32)
    params = convert_from_torch(
        [entry for pair in names.items() for entry in map_linear(*pair)],
        {name: x for name, x in get_tensors(torch_block).items() if ".emb." not in name},
        jax.eval_shape(block.init, KEY, x.numpy(), condition)["params"],
        "",
    )
    actual, _ = jax.jit(partial(apply_params, block))(params, x.numpy(), condition)
    assert (
        compute_relative_error(actual, torch_block(x, timestep=t, class_labels=label).numpy())
        < 1e-5
    )


def make_diffusers_unet(inputs, outputs, **options):
    blocks = {"down_block_types": 2 * ["DownBlock2D"], "up_block_types": 2 * ["UpBlock2D"]}
    sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    return randomize_parameters(UNet2DModel(None, inputs, outputs, **blocks, **sizes, **options))


def test_unet_backbone_matches_strided_convolution_and_diffusers_unet():
    stem, unet = randomize_parameters(torch.nn.Conv2d(3, 8, 4, 4)), make_diffusers_unet(8, 8)
    for name, parameter in unet.named_parameters():
        parameter *= "time_emb" not in name  # a backbone has no time
    tensors = {name: x for name, x in get_tensors(unet).items() if "time_emb" not in name}
    tensors |= {f"stem.{name}": x for name, x in get_tensors(stem).items()}
    network, images = UNetBackbone((8, 16), depth=1, heads=2), sample_normal(2, 16, 24, 3)
    shapes = jax.eval_shape(network.init, KEY, images)["params"]
    params = convert_from_torch(make_identity_name_table(shapes), tensors, shapes, "")
    expected = unet(stem(to_channels_first(images)), 0).sample
    actual = jax.jit(partial(apply_params, network))(params, images)
    assert compute_relative_error(actual, to_channels_last(expected)) < 1e-5


def test_compositional_unet_matches_class_conditional_diffusers_unet():
    embed = randomize_parameters(torch.nn.Linear(5, 32))
    unet = make_diffusers_unet(3, 4, class_embed_type="identity")
    tensors = get_tensors(unet) | {f"slot_embedding.{k}": x for k, x in get_tensors(embed).items()}
    noisy, t, slots = sample_normal(2, 4, 6, 3), np.array([3, 700]), sample_normal(2, 3, 5)
    network = CompositionalUNet((8, 16), depth=1, heads=2)
    shapes = jax.eval_shape(network.init, KEY, noisy, t, slots)["params"]
    params = convert_from_torch(make_identity_name_table(shapes), tensors, shapes, "")
    actual = jax.jit(partial(apply_params, network))(params, noisy, t, slots)

    classes = embed(torch.tensor(slots)).unbind(1)
    slot_outputs = torch.stack(
        [unet(to_channels_first(noisy), torch.tensor(t), c).sample for c in classes]
    )
    expected = (slot_outputs[:, :, 3:].softmax(0) * slot_outputs[:, :, :3]).sum(0)
    assert compute_relative_error(actual.prediction, to_channels_last(expected)) < 1e-4


@pytest.fixture(scope="module", params=["dit", "unet"])
def denoise(request):
    network = {"dit": CompositionalDiT(8, 2, 2, patch=2), "unet": CompositionalUNet((8,), 0, 2)}
    network, noisy, t = network[request.param], sample_normal(2, 4, 6, 3), np.array([3, 700])
    shapes = jax.eval_shape(network.init, KEY, noisy, t, sample_normal(2, 4, 5))
    params = perturb_params(jax.tree.map(lambda x: np.zeros(x.shape, np.float32), shapes), 0.4)
    return jax.jit(lambda slots, present=None: network.apply(params, noisy, t, slots, present))


@given(st.integers(0, 1000), st.permutations(range(4)))
def test_denoiser_is_permutation_equivariant_in_slots(denoise, seed, order):
    slots = 3 * sample_normal(2, 4, 5, seed=seed)
    original, permuted = denoise(slots), denoise(slots[:, order])
    assert np.ptp(original.masks, axis=1).max() > 1e-3
    np.testing.assert_allclose(permuted.masks, np.asarray(original.masks)[:, order], atol=1e-5)
    assert compute_relative_error(permuted.prediction, original.prediction) < 1e-5
    mixed = (np.asarray(original.masks)[..., None] * original.slot_predictions).sum(axis=1)
    assert compute_relative_error(mixed, original.prediction) < 1e-5


@given(st.integers(0, 1000), st.permutations([True, True, False, False]))
def test_denoiser_ignores_absent_slots(denoise, seed, present):
    slots = 3 * sample_normal(2, 4, 5, seed=seed)
    masked, fewer = denoise(slots, np.array([present] * 2)), denoise(slots[:, present])
    assert compute_relative_error(masked.prediction, fewer.prediction) < 1e-5


@pytest.fixture(scope="module")
def tiny_dino(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 2}
    config = ViTConfig(**sizes, num_attention_heads=2, image_size=32, patch_size=8)
    directory = tmp_path_factory.mktemp("dino")
    randomize_parameters(ViTModel(config)).save_pretrained(directory)
    return directory


@pytest.mark.parametrize("shape", [(32, 32), (24, 56)])
def test_dino_matches_transformers_vit(tiny_dino, shape):
    model = ViTModel.from_pretrained(tiny_dino)
    assert compute_dino_error(tiny_dino, model, np.tanh(sample_normal(2, *shape, 3))) < 1e-5


def test_dino_reads_timms_layout(tiny_dino, tmp_path):
    renames = {"embeddings.patch_embeddings.projection": "patch_embed.proj", "layernorm.": "norm."}
    renames |= {"embeddings.cls": "cls", "embeddings.position_embeddings": "pos_embed"}
    renames |= {"encoder.layer": "blocks", "layernorm_before": "norm1", "layernorm_after": "norm2"}
    renames |= {"attention.output.dense": "attn.proj", "intermediate.dense": "mlp.fc1"}
    renames |= {"output.dense": "mlp.fc2", "attention.attention.query": "attn.qkv"}
    source_tensors, tensors = load_file(tiny_dino / "model.safetensors"), {}
    for name, tensor in source_tensors.items():
        if "query" in name:
            parts = [
                source_tensors[name.replace("query", part)] for part in ("query", "key", "value")
            ]
            tensor = np.concatenate(parts)
        for old, new in renames.items():
            name = name.replace(old, new)
        if not any(word in name for word in ("key", "value", "pooler")):
            tensors[name] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    network = vit.read_network(tiny_dino, np.float32)
    actual, expected = (
        vit.read_params(f / "model.safetensors", network) for f in (tmp_path, tiny_dino)
    )
    assert compute_relative_error(actual, expected) == 0

    (config := tmp_path / "config.json").write_text('{"architecture": "vit_small_patch8_224"}')
    small = vit.read_network(tmp_path, np.float32)
    assert (small.width, small.heads, small.patch, small.table_side) == (384, 6, 8, 28)
    config.write_text(json.dumps({"architecture": "resnet18"}))
    with pytest.raises(UserError, match="architecture='resnet18'"):
        vit.read_network(tmp_path, np.float32)


def test_load_components_rejects_mismatched_backbone_name(tiny_dino, tiny_base):
    config = make_codit_config(tiny_base)
    config.backbone.update(name="dinov2", source=str(tiny_dino))
    with pytest.raises(UserError, match="backbone.name=dino."):
        load_components(config)


def test_load_components_accepts_standalone_vae_with_custom_scale(tiny_base):
    base_config, vae_config = make_codit_config(tiny_base), make_codit_config(tiny_base / "vae")
    vae_config.latent_scale = 0.8175
    first, second = load_components(base_config), load_components(vae_config)
    assert (first.method.space.vae.scale, second.method.space.vae.scale) == (0.5, 0.8175)
    assert first.sources["vae"]["sha256"] == second.sources["vae"]["sha256"]


def test_sample_crop_at_full_scale_spans_shorter_edge():
    crops = np.array([sample_crop(np.random.default_rng(seed), 1.0) for seed in range(50)])
    assert np.all(crops[:, 0] == 1) and np.ptp(crops[:, 2]) > 0.8


@pytest.mark.slow
def test_unconditional_denoiser_trains_without_changing_other_updates():
    def compute_updates(has_unconditional_denoiser):
        config = make_tiny_config()
        config.denoiser.unconditional = has_unconditional_denoiser
        config.optimizer.update(
            warmup_steps=0, clip=1e-9
        )  # so that Adam's epsilon exposes clipping
        method, optimizer = load_components(config).method, make_optimizer(config.optimizer)
        batch = {"image": np.stack([make_image(seed, 16, 16) for seed in range(2)])}

        def run_step():
            trainable = jax.tree.map(
                lambda x: x + 0.1 * jax.random.normal(KEY, x.shape), method.init(KEY)
            )
            random_inputs = method.sample_random_inputs(KEY, np.arange(2))
            grads, metrics = jax.grad(method.compute_loss, has_aux=True)(
                trainable, {}, batch, random_inputs
            )
            return grads, optimizer.update(grads, optimizer.init(trainable), trainable)[0], metrics

        return jax.jit(run_step)()

    (grads, updates, metrics), (_, baseline_updates, baseline_metrics) = (
        compute_updates(True),
        compute_updates(False),
    )
    assert np.abs(grads["unconditional"]["final"]["linear"]["kernel"]).max() > 1e-3
    del updates["unconditional"]
    assert compute_relative_error(updates, baseline_updates) < 1e-4
    assert metrics["loss"] == pytest.approx(float(baseline_metrics["loss"]), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["unet", "dino"])
def test_codit_preset_trains_segments_and_generates_non_square_images(
    tiny_base, tiny_dino, coco, tmp_path, variant
):
    config = make_codit_config(tiny_base / "vae", variant)
    config.data.dir, config.backbone.source = str(coco), str(tiny_dino)
    config.update(steps=2, eval_every=0)
    ocd.train(config, tmp_path)
    first, last = read_metrics(tmp_path)
    assert first["error_unconditional"] != last["error_unconditional"] > 0
    model = ocd.load(tmp_path)
    scene = model.encode(make_image(0, 70, 40))
    assert scene.attention.shape == {"unet": (3, 8, 14), "dino": (3, 2, 4)}[variant]
    assert model.generate(scene.emphasise(1), steps=2).shape == (40, 70, 3)
