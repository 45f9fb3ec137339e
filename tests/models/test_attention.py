from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from einops import rearrange
from hypothesis import given, settings
from hypothesis import strategies as st
from support import compute_relative_error, sample_normal

from ocd import UserError
from ocd.models.attention import blocked, selection
from ocd.models.attention import dot_product as module
from ocd.models.attention.dot_product import compute_attention, compute_attention_weights
from ocd.runtime.sharding import jit_data_parallel, make_mesh


def run_torch_vjp(arrays, cotangent, heads, key_mask):
    tensors = [torch.tensor(np.float32(x), requires_grad=True) for x in arrays]
    split = (rearrange(x, "b n (h d) -> b h n d", h=heads) for x in tensors)
    mask = None if key_mask is None else torch.tensor(key_mask)[:, None, None]
    y = torch.nn.functional.scaled_dot_product_attention(*split, attn_mask=mask)
    y = rearrange(y, "b h n d -> b n (h d)")
    y.backward(torch.tensor(np.float32(cotangent)))
    return [y.detach().numpy(), *(x.grad.numpy() for x in tensors)]


def run_jax_vjp(arrays, cotangent, heads, key_mask, implementation="xla"):
    def run_vjp(*inputs):
        y, backward = jax.vjp(
            lambda *qkv: compute_attention(*qkv, heads, key_mask, implementation=implementation),
            *inputs,
        )
        return y, *backward(cotangent)

    return jax.jit(run_vjp)(*arrays)


@settings(max_examples=10)
@given(st.integers(1, 20), st.integers(2, 20), st.sampled_from([1, 3]), st.sampled_from([3, 512]))
def test_attention_values_and_gradients_match_pytorch(queries, keys, heads, block):
    arrays = (
        sample_normal(2, queries, 6),
        sample_normal(2, keys, 6, seed=1),
        sample_normal(2, keys, 6, seed=2),
    )
    case = (
        arrays,
        sample_normal(2, queries, 6, seed=3),
        heads,
        np.arange(keys) >= [[0], [keys // 2]],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "MAX_UNBLOCKED_KEYS", block)
        patch.setattr(blocked, "BLOCK_SIZE", 16 * block)
        assert compute_relative_error(run_jax_vjp(*case), run_torch_vjp(*case)) < 1e-5


@pytest.mark.parametrize("scale", [1, 100])  # the second overflows a softmax without its shift
def test_unblocked_attention_over_many_keys_matches_pytorch(monkeypatch, scale):
    monkeypatch.setattr(module, "compute_blocked_attention", None)
    arrays = [sample_normal(1, 600, 12, seed=seed) for seed in range(3)]
    arrays[0] = scale * arrays[0]
    actual = jax.jit(partial(compute_attention, heads=2, max_unblocked_keys=600))(*arrays)
    expected = run_torch_vjp(arrays, arrays[0], 2, None)[0]
    np.testing.assert_allclose(actual, expected, atol=2e-6 * scale)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize(
    "queries, keys, size, masked",
    [(1025, 1025, 64, False), (4096, 84, 40, True), (49, 109, 20, True), (256, 256, 80, False)],
)
def test_cudnn_attention_matches_pytorch(queries, keys, size, masked):
    *arrays, cotangent = (
        sample_normal(3, length, 2 * size, seed=seed).astype(jnp.bfloat16)
        for seed, length in enumerate([queries, keys, keys, queries])
    )
    key_mask = np.arange(keys) % [[1], [2], [17]] == 0 if masked else None
    actual = run_jax_vjp(
        arrays, cotangent, 2, key_mask, selection.select_attention_implementation("fused")
    )
    for value, expected_value in zip(
        actual, run_torch_vjp(arrays, cotangent, 2, key_mask), strict=True
    ):
        assert compute_relative_error(np.float32(value), expected_value) < 0.02


def test_attention_weights_match_pytorch_mean_over_heads():
    layer = torch.nn.MultiheadAttention(6, 2, bias=False, batch_first=True)
    layer.in_proj_weight.data = torch.eye(6).repeat(3, 1)
    query, key, key_mask = (
        sample_normal(2, 5, 6),
        sample_normal(2, 4, 6),
        np.arange(4) >= [[0], [2]],
    )
    _, expected_value = layer(*map(torch.tensor, (query, key, key, ~key_mask)))
    assert (
        compute_relative_error(
            compute_attention_weights(query, key, 2, key_mask), expected_value.detach().numpy()
        )
        < 1e-5
    )


def test_blocked_attention_never_materializes_weight_matrix():
    x = jax.ShapeDtypeStruct((1, 4096, 80), jnp.float32)
    gradient = jax.jit(jax.grad(lambda *qkv: (compute_attention(*qkv, 2) ** 2).sum(), (0, 1, 2)))
    assert gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes < 4 * 4096**2


@pytest.mark.parametrize("queries, keys, size, devices", [(130, 257, 40, 4), (256, 640, 8, 1)])
def test_splash_attention_matches_xla_with_padding_and_key_mask(queries, keys, size, devices):
    shapes = [(devices, length, 2 * size) for length in (queries, keys, keys, queries)]
    batch = [sample_normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    key_mask = np.arange(keys) >= 50 * np.arange(devices)[:, None]

    def run_vjp(implementation, _, batch):
        *qkv, cotangent, key_mask = batch
        y, backward = jax.vjp(
            lambda *qkv: compute_attention(*qkv, 2, key_mask, implementation=implementation), *qkv
        )
        return y, *backward(cotangent)

    fused, reference = (
        jit_data_parallel(partial(run_vjp, implementation), make_mesh(devices))(
            (), [*batch, key_mask]
        )
        for implementation in ("splash_interpreted", "xla")
    )
    for actual, expected in zip(fused, reference, strict=True):
        assert 0 < compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    "size, keys, dtype, masked, used",
    [
        (40, 1025, jnp.bfloat16, False, True),
        (20, 256, jnp.bfloat16, False, True),
        (160, 256, jnp.bfloat16, False, False),
        (40, 256, jnp.float32, False, False),
        (40, 84, jnp.bfloat16, True, True),
    ],
)
def test_cudnn_attention_receives_only_supported_inputs(
    monkeypatch, size, keys, dtype, masked, used
):
    reference, calls = jax.nn.dot_product_attention, []

    def mock_attention(q, k, v, implementation=None, **options):
        if implementation == "cudnn":
            calls.append(q.shape[-1] % 8)
        return reference(q, k, v, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", mock_attention)
    qkv = [sample_normal(1, keys, 2 * size, seed=seed).astype(dtype) for seed in range(3)]
    key_mask = np.arange(keys)[None] % 3 == 1 if masked else None
    actual, expected = (
        jax.jit(partial(compute_attention, heads=2, implementation=k))(*qkv, key_mask=key_mask)
        for k in ("cudnn", "xla")
    )
    assert calls == ([0] if used else [])
    assert compute_relative_error(np.float32(actual), np.float32(expected)) < 0.02


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="cuDNN must be absent")
@pytest.mark.parametrize("implementation, chosen", [("splash_interpreted", True), ("cudnn", False)])
def test_select_attention_implementation_probes_fused_kernel(
    monkeypatch, log, implementation, chosen
):
    monkeypatch.setitem(selection.FUSED_IMPLEMENTATIONS, "cpu", implementation)
    select = selection.select_attention_implementation.__wrapped__
    assert (
        select("auto") == (implementation if chosen else "xla") and ("XLA's" in log.text) != chosen
    )
    if not chosen:
        with pytest.raises(UserError, match="attention=auto"):
            select("fused")
