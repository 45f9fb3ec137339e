"""The FLOP counter, and the savings that it measures."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import to_channels_first, to_channels_last
from support import compute_relative_error, make_coda_config, sample_normal
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import flops
from ocd.method.pretrained import load_components
from ocd.models.layers import Conv, DoublingConv, apply_params
from ocd.runtime.sharding import make_mesh
from ocd.training.optimizer import make_optimizer
from ocd.training.step import init_state, make_step


def test_count_flops_matches_pytorch_for_a_scan_and_a_strided_convolution_gradient():
    x, kernel, weights = sample_normal(2, 8, 8, 3), sample_normal(3, 3, 3, 5), sample_normal(5, 5)

    def compute_loss(x, kernel, weights):
        y = apply_params(Conv(5, 3, stride=2), {"kernel": kernel, "bias": np.zeros(5)}, x)
        return jax.lax.scan(lambda y, _: (y @ weights, None), y, length=3)[0].var()

    tensors = [
        to_channels_first(x),
        torch.tensor(kernel).permute(3, 2, 0, 1),
        torch.tensor(weights),
    ]
    with FlopCounterMode(display=False) as counter:
        y = F.conv2d(*(t.requires_grad_() for t in tensors[:2]), stride=2, padding=1).movedim(1, -1)
        (y @ tensors[2].requires_grad_() @ tensors[2] @ tensors[2]).var().backward()
    counted = flops.count_flops(jax.jit(jax.grad(compute_loss, (0, 1, 2))), x, kernel, weights)
    assert counted == counter.get_total_flops()


@settings(max_examples=5)
@given(st.integers(1, 5), st.integers(1, 5))
def test_doubling_conv_matches_pytorch_upsampling_and_convolution(height, width):
    x, kernel, bias = (
        sample_normal(2, height, width, 3),
        sample_normal(3, 3, 3, 4),
        sample_normal(4),
    )
    actual = jax.jit(partial(apply_params, DoublingConv(4, 3)))({"kernel": kernel, "bias": bias}, x)
    doubled = F.interpolate(to_channels_first(x), scale_factor=2)
    expected = F.conv2d(doubled, torch.tensor(kernel).permute(3, 2, 0, 1), torch.tensor(bias), 1, 1)
    assert compute_relative_error(actual, to_channels_last(expected)) < 1e-5


@pytest.mark.slow
def test_full_size_step_is_within_its_flop_budget():
    counts = flops.count_recipe_tflop()
    assert 4.5 < counts["authors_tflop_per_image"] < 4.9
    assert 3 < counts["coda_tflop_per_image"] <= 3.5
    assert 2 < counts["coda_fast_tflop_per_image"] <= 2.3


@pytest.mark.slow
@pytest.mark.parametrize("one_in", [1, 4])
def test_step_divides_its_flops_among_four_devices(one_in, tiny_base, tiny_dinov2):
    config, key = make_coda_config(tiny_base, tiny_dinov2, ""), jax.random.key(0)
    config.contrastive.one_in = one_in
    components, optimizer = load_components(config), make_optimizer(config.optimizer)
    method, size = components.method, config.data.size
    state = jax.eval_shape(partial(init_state, method, optimizer, key), components.finetuned)
    shapes, batch = (
        (state, components.pretrained),
        {"image": np.zeros((32, size, size, 3), np.uint8)},
    )

    def count_device_flops(devices):
        step = make_step(method, optimizer, make_mesh(devices), shapes, key, microbatches=1)
        return step.lower(*shapes, batch).compile().cost_analysis()["flops"]

    assert count_device_flops(4) <= 0.27 * count_device_flops(1)
