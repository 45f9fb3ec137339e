import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import compute_relative_error, sample_normal

from ocd.models.denoisers import dit
from ocd.models.layers import GroupNorm, apply_gelu, apply_params


@jax.jit
def run_group_norm_vjp(x, cotangent):
    params = {"scale": jnp.arange(1.0, 7), "bias": jnp.ones(6)}
    y, backward = jax.vjp(lambda x: apply_params(GroupNorm(2, 1e-5), params, x), x)
    return y, *backward(cotangent.astype(x.dtype))


@pytest.mark.parametrize(
    "dtype, max_offset, tolerance", [(jnp.float32, 1000, 1e-4), (jnp.bfloat16, 30, 0.01)]
)
@settings(max_examples=20)
@given(seed=st.integers(0, 1000), offset=st.floats(-1, 1))
def test_group_norm_matches_pytorch_at_large_mean(dtype, max_offset, tolerance, seed, offset):
    x = (sample_normal(2, 5, 7, 6, seed=seed) + max_offset * offset).astype(dtype)
    cotangent = sample_normal(*x.shape, seed=seed + 1)
    tensor = torch.tensor(np.float64(x), requires_grad=True)
    weights = torch.arange(1.0, 7).double(), torch.ones(6).double()
    y = torch.nn.functional.group_norm(tensor.movedim(3, 1), 2, *weights).movedim(1, 3)
    y.backward(torch.tensor(cotangent))
    for actual, expected in zip(run_group_norm_vjp(x, cotangent), (y, tensor.grad), strict=True):
        assert compute_relative_error(np.float32(actual), expected.detach().numpy()) < tolerance


def test_gelu_matches_pytorch_in_bfloat16():
    x = np.linspace(-8, 8, 1001).astype(jnp.bfloat16)
    expected = torch.nn.functional.gelu(torch.tensor(np.float64(x)))
    np.testing.assert_allclose(np.float32(jax.jit(apply_gelu)(x)), expected, rtol=2**-8, atol=2e-6)


def test_dit_block_sums_no_gradient_in_bfloat16():
    """Inspects the lowered program, because a CPU upcasts such sums and a GPU does not."""
    block = dit.Block(2, 2, jnp.bfloat16)
    inputs = jnp.ones((2, 5, 8), "bfloat16"), jnp.ones((2, 8))
    params = jax.eval_shape(block.init, jax.random.key(0), *inputs)
    gradient = jax.jit(jax.grad(lambda p: block.apply(p, *inputs)[0].astype("float32").sum()))
    sums = [x for x in gradient.lower(params).as_text().splitlines() if "stablehlo.reduce" in x]
    assert len(sums) > 10 and all("2x1x48" in line for line in sums if "bf16" in line)  # one term
