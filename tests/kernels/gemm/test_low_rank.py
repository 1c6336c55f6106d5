import pytest
import torch

from megatron_fp4_kernels.gemm.low_rank import (
    expert_factor_gradients,
    linear_factor_gradients,
    merge_factors,
)
from megatron_fp4_kernels.moe.grouping import group_by_expert
from tests.support.numbers import BF16_ROUNDING, DEVICE, float64_leaf, randn, relative_error


def merged(weight, a, b, scale):
    merge_factors(weight := weight.clone(), a, b, scale)
    return weight.cpu().view(torch.int16)


def merged_by_numpy(weight, a, b, scale):
    """The documented order, in NumPy's FP32 on the host."""
    weight, a, b = (x.float().cpu().numpy() for x in (weight, a, b))
    total = sum(b[..., [index]] * a[..., [index], :] for index in range(b.shape[-1]))
    return torch.from_numpy(weight + total * scale).bfloat16().view(torch.int16)


@pytest.mark.parametrize(
    ("shape", "a_shape", "b_shape"),
    [
        ((40, 144), (5, 144), (40, 5)),
        ((3, 40, 144), (5, 144), (3, 40, 5)),
        ((3, 40, 48), (3, 1, 48), (40, 1)),
    ],
)
def test_a_merge_has_the_same_bits_on_every_path_and_for_any_shard(path, shape, a_shape, b_shape):
    weight, a, b = randn(*shape), randn(*a_shape), randn(*b_shape)
    expected = merged_by_numpy(weight, a, b, 32 / 5)
    assert torch.equal(merged(weight, a, b, 32 / 5), expected)
    rows = (x[..., 7:, :].contiguous() for x in (weight, b))
    assert torch.equal(merged(next(rows), a, next(rows), 32 / 5), expected[..., 7:, :])


def test_a_zero_factor_changes_no_bit_of_a_weight_and_not_the_sign_of_a_zero(path):
    weight = randn(8, 16)
    weight[:4] *= 0
    found = merged(weight, randn(2, 16), torch.zeros_like(weight[:, :2]), 2.0)
    assert torch.equal(found, weight.cpu().view(torch.int16))


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours, theirs) < BF16_ROUNDING


def test_a_linear_layers_factor_gradients_match_float64(path):
    x, grad, a, b = randn(37, 48), randn(37, 80), randn(3, 48), randn(80, 3)
    a64, b64 = float64_leaf(a), float64_leaf(b)
    expected = torch.autograd.grad(x.double() @ (b64 @ a64).T, (a64, b64), grad.double())
    assert_close(linear_factor_gradients(x, grad, a, b), expected)


@pytest.mark.parametrize("rank", [3, 16])
def test_the_experts_factor_gradients_match_float64_with_padding_and_an_idle_expert(path, rank):
    ids = torch.randint(-1, 3, (50, 2), dtype=torch.int32).to(DEVICE)
    grouping = group_by_expert(ids, 4)
    tokens, rows, shared, own = randn(50, 48), randn(100, 80), randn(rank, 48), randn(4, 80, rank)
    rows[(ids >= 0).sum() :] = torch.nan

    shared64, own64 = float64_leaf(shared), float64_leaf(own)
    token, choice = (ids >= 0).nonzero().T
    outputs = (own64 @ shared64)[ids[token, choice]] @ tokens[token, :, None].double()
    grad = rows[grouping.positions[token, choice], :, None].double()
    expected = torch.autograd.grad(outputs, (shared64, own64), grad)
    assert_close(expert_factor_gradients(tokens, rows, shared, own, grouping), expected)
