"""DINOSAUR's loss, masks and gradients, against a rendering in PyTorch's own layers."""

import jax
import numpy as np
import pytest
import torch
from oracles import compute_relative_error
from support import sample_normal
from torch import nn
from torch.nn import functional as F

import ocd
from ocd.method.factory import Networks, build_method
from ocd.models.backbones.vit import ViT

CHANNELS, SLOT_SIZE, SLOT_COUNT, GRID, HEADS, DEPTH = 12, 8, 3, 3, 2, 2


def apply_linear(params, x):
    return F.linear(x, params["kernel"].T, params.get("bias"))


def apply_norm(params, x):
    return F.layer_norm(x, x.shape[-1:], params["scale"], params["bias"])


def run_slot_attention(params, features, noise):
    x = apply_linear(params["feature_mlp_in"], apply_norm(params["feature_norm"], features))
    x = apply_norm(params["input_norm"], apply_linear(params["feature_mlp_out"], x.relu()))
    slots = params["mean"] + params["log_std"].exp() * noise
    step = params["iteration"]
    gru_params = {}
    for name, suffix in [("input", "ih"), ("hidden", "hh")]:
        gru_params[f"weight_{suffix}"] = step["gru"][name]["kernel"].T
        gru_params[f"bias_{suffix}"] = step["gru"][name]["bias"]
    for _ in range(3):
        queries = apply_norm(step["slot_norm"], slots) @ step["query"]
        attention = (queries @ (x @ step["key"]).mT * SLOT_SIZE**-0.5).softmax(dim=1)
        updates = F.normalize(attention + 1e-8, p=1, dim=-1) @ (x @ step["value"])
        inputs = updates.flatten(0, 1), slots.flatten(0, 1)
        cell = nn.GRUCell(SLOT_SIZE, SLOT_SIZE)
        slots = torch.func.functional_call(cell, gru_params, inputs).view_as(slots)
        hidden = apply_linear(step["mlp_in"], apply_norm(step["mlp_norm"], slots)).relu()
        slots = slots + apply_linear(step["mlp_out"], hidden)
    return slots


def run_mlp_decoder(params, slots, _):
    x = slots[:, :, None] + params["position"].flatten(0, 1)
    for index in range(DEPTH):
        x = apply_linear(params[f"hidden_{index}"], x).relu()
    alpha = apply_linear(params["mask"], x).softmax(dim=1)
    return (alpha * apply_linear(params["output"], x)).sum(dim=1), alpha[..., 0]


def convert_block_params(block):
    tensors = {}
    for torch_name, name in [("self_attn", "self"), ("multihead_attn", "cross")]:
        attention = block[f"{name}_attention"]
        maps = [attention[part] for part in ("query", "key", "value")]
        tensors[f"{torch_name}.in_proj_weight"] = torch.cat([m["kernel"].T for m in maps])
        tensors[f"{torch_name}.in_proj_bias"] = torch.cat([m["bias"] for m in maps])
        tensors[f"{torch_name}.out_proj.weight"] = attention["output"]["kernel"].T
        tensors[f"{torch_name}.out_proj.bias"] = attention["output"]["bias"]
    for index, name in enumerate(["mlp_in", "mlp_out"], 1):
        tensors[f"linear{index}.weight"] = block[name]["kernel"].T
        tensors[f"linear{index}.bias"] = block[name]["bias"]
    for index, name in enumerate(["self_norm", "cross_norm", "mlp_norm"], 1):
        tensors[f"norm{index}.weight"] = block[name]["scale"]
        tensors[f"norm{index}.bias"] = block[name]["bias"]
    return tensors


def run_transformer_decoder(params, slots, target):
    x = torch.cat([params["start_token"].expand(len(target), 1, -1), target[:, :-1]], dim=1)
    x = apply_norm(params["input_norm"], apply_linear(params["input_embedding"], x))
    memory = apply_norm(params["slot_norm"], apply_linear(params["slot_embedding"], slots))
    layer = nn.TransformerDecoderLayer(
        CHANNELS, HEADS, 4 * CHANNELS, dropout=0.0, batch_first=True, norm_first=True
    )
    weights = []
    layer.multihead_attn.register_forward_hook(
        lambda module, inputs, _: weights.append(module.forward(*inputs)[1])
    )
    causal_mask = nn.Transformer.generate_square_subsequent_mask(GRID**2)
    for index in range(DEPTH):
        tensors = convert_block_params(params[f"block_{index}"])
        x = torch.func.functional_call(layer, tensors, (x, memory, causal_mask), strict=True)
    return x, weights[-1].mT


@pytest.mark.parametrize(
    "variant, run_decoder", [("mlp", run_mlp_decoder), ("transformer", run_transformer_decoder)]
)
def test_dinosaur_matches_pytorch(variant, run_decoder):
    config = ocd.preset(f"dinosaur_coco:{variant}", {"precision": "float32", "data.size": 2 * GRID})
    config.slots.update(count=SLOT_COUNT, size=SLOT_SIZE, out_size=SLOT_SIZE, hidden=16)
    config.denoiser.update(width=16, depth=DEPTH, heads=HEADS)
    method = build_method(config, Networks(ViT(CHANNELS, 1, 1, patch=2, v2=False)))
    shapes, structure = jax.tree.flatten(jax.eval_shape(method.init, jax.random.key(0)))
    leaves = [0.4 * sample_normal(*leaf.shape, seed=index) for index, leaf in enumerate(shapes)]
    params = structure.unflatten(leaves)
    features = sample_normal(2, GRID, GRID, CHANNELS)

    @jax.jit
    def run_jax(params):
        random_inputs = method.sample_random_inputs(jax.random.key(1), np.arange(2))
        arguments = params, {}, {"features": features}, random_inputs, False
        (loss, _), grads = jax.value_and_grad(method.compute_loss, has_aux=True)(*arguments)
        return loss, grads, method.compute_outputs(*arguments), random_inputs.slot_noise

    loss, grads, outputs, noise = jax.device_get(run_jax(params))
    tensors = jax.tree.map(lambda array: torch.tensor(array, requires_grad=True), params)
    target = torch.tensor(features).flatten(1, 2)
    slots = run_slot_attention(tensors["slots"], target, torch.tensor(noise))
    prediction, masks = run_decoder(tensors["denoiser"], slots, target)
    expected_loss = F.mse_loss(prediction, target)
    expected_loss.backward()

    assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
    for name, expected in {"slots": slots, "prediction": prediction, "masks": masks}.items():
        actual = outputs[name].reshape(expected.shape)
        assert compute_relative_error(actual, expected.detach().numpy()) < 1e-4, name
    for group in params:
        actual = np.concatenate([grad.ravel() for grad in jax.tree.leaves(grads[group])])
        expected = torch.cat([tensor.grad.ravel() for tensor in jax.tree.leaves(tensors[group])])
        assert compute_relative_error(actual, expected.numpy()) < 1e-4, group
