import pytest
import torch
import torch.nn.functional as F

from megatron_fp4_kernels.attention import CacheWrite
from megatron_fp4_kernels.formats.fp8_kv import round_keys_and_values
from megatron_fp4_kernels.rowwise.rope import rope, rope_table
from megatron_fp4_kernels.selfcheck.attention import empty_cache
from tests.support.numbers import (
    BF16_ROUNDING,
    DEVICE,
    assert_gradients_match,
    float64_leaf,
    randn,
    relative_error,
)


def rotate_as_complex_numbers(x, positions, dims):
    half = dims // 2
    angles = positions[:, None] * 1e4 ** -(torch.arange(half, device=DEVICE).double() / half)
    rotated = torch.complex(x[..., :half], x[..., half:dims]) * (1j * angles).exp()[:, None, None]
    return torch.cat((rotated.real, rotated.imag, x[..., dims:]), -1)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("queries", "head_dim", "dims"), [(1, 16, 16), (8, 128, 128), (12, 128, 64), (3, 32, 12)]
)
def test_rope_and_its_gradients_agree_with_float64(path, queries, head_dim, dims, normed):
    qkv = randn(37, 2, queries + 2, head_dim).requires_grad_()
    gains = [randn(head_dim).requires_grad_() if normed else None for _ in "qk"]
    positions = torch.randint(500, (37,), device=DEVICE)
    table = rope_table(500, dims, 1e4, DEVICE)
    inputs = [qkv, *gains] if normed else [qkv]
    leaves = [float64_leaf(tensor) for tensor in inputs]
    q, k, v = leaves[0].split((queries, 1, 1), 2)
    if normed:
        q, k = (
            F.rms_norm(x, (head_dim,), g, 1e-6) for x, g in zip((q, k), leaves[1:], strict=True)
        )
    expected = torch.cat((rotate_as_complex_numbers(torch.cat((q, k), 2), positions, dims), v), 2)

    out = rope(qkv, positions, table, *gains, 1e-6)
    assert relative_error(out, expected) < BF16_ROUNDING / 2
    assert torch.equal(rope(qkv[3:4, 1:], positions[3:4], table, *gains, 1e-6), out[3:4, 1:])
    assert_gradients_match(out, inputs, expected, leaves)


def test_a_rope_table_cached_in_inference_mode_can_be_used_in_training():
    with torch.inference_mode():
        assert not rope_table(7, 16, 123.0, DEVICE).is_inference()


def test_rope_with_zero_centred_gains_at_head_dim_256_agrees_with_float64(path):
    inputs = [randn(5, 1, 4, 256), randn(256), randn(256)]
    qkv, *gains = leaves = [float64_leaf(tensor.requires_grad_()) for tensor in inputs]
    positions, (q, k, v) = torch.arange(5, device=DEVICE), qkv.split((2, 1, 1), 2)
    normed = [F.rms_norm(x, (256,), 1 + gain, 1e-6) for x, gain in zip((q, k), gains, strict=True)]
    expected = torch.cat((rotate_as_complex_numbers(torch.cat(normed, 2), positions, 64), v), 2)
    table = rope_table(5, 64, 1e4, DEVICE)
    out = rope(inputs[0], positions, table, *inputs[1:], 1e-6, zero_centered=True)
    assert relative_error(out, expected) < BF16_ROUNDING / 2
    assert_gradients_match(out, inputs, expected, leaves)


@pytest.mark.parametrize("dims", [32, 12])
@pytest.mark.parametrize("fp8", [False, True])
def test_rope_rounds_and_caches_keys_and_values_as_the_separate_references_do(path, fp8, dims):
    qkv = (randn(7, 2, 5, 32) * randn(7, 2, 5, 1).mul(4).exp2()).requires_grad_()
    positions, grad = torch.arange(7, device=DEVICE), randn(*qkv.shape)
    arguments = (positions, rope_table(7, dims, 1e4, DEVICE), randn(32), randn(32), 1e-6)
    plain = rope(qkv, *arguments)
    expected = round_keys_and_values(plain.clone()) if fp8 else plain

    cache = empty_cache(qkv, torch.zeros(1, 3, dtype=torch.int32, device=DEVICE), fp8)
    write = CacheWrite(cache, positions % 3, 9 * positions)
    out = rope(qkv, *arguments, write, fp8=fp8)
    assert torch.equal(out, expected)
    assert torch.equal(rope(qkv, *arguments, fp8=fp8), expected)
    assert torch.equal(torch.stack(cache.read(write.pages, write.slots), 2), expected[:, :, -2:])
    assert torch.equal(*(torch.autograd.grad(result, qkv, grad)[0] for result in (out, expected)))
