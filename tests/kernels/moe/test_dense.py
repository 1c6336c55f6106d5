import pytest
import torch
import torch.nn.functional as F

from megatron_fp4_kernels.moe.dense import dense_grouping, dense_routes, dense_swiglu
from megatron_fp4_kernels.moe.grouping import group_by_expert
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, using_path
from tests.support.numbers import DEVICE, assert_gradients_match, float64_leaf, randn


@pytest.mark.parametrize("tokens", [1, 16, 70, 300])
def test_dense_grouping_equals_group_by_expert(tokens):
    with using_path(KernelPath.BF16_CORES):
        sorted_ = group_by_expert(dense_routes(tokens, DEVICE)[1], 1)
    dense = dense_grouping(tokens, DEVICE)
    for field in ("offsets", "positions", "slots", "tokens"):
        assert torch.equal(getattr(dense, field), getattr(sorted_, field)), field
    assert dense.tile_rows == sorted_.tile_rows
    assert dense.tiles.dtype == sorted_.tiles.dtype
    assert dense.tiles.tolist() == [tile for tile in sorted_.tiles.tolist() if tile[2]]


def test_dense_routes_cached_in_inference_mode_can_be_used_in_training():
    with torch.inference_mode():
        made = (*dense_routes(5000, DEVICE), dense_grouping(5000, DEVICE).tiles)
    assert not any(tensor.is_inference() for tensor in made)


def test_the_gradient_of_swiglu_agrees_with_float64(path):
    gate_up = randn(7, 96).requires_grad_()
    leaf = float64_leaf(gate_up)
    expected = F.silu(leaf[:, :48]) * leaf[:, 48:]
    assert_gradients_match(dense_swiglu(gate_up), [gate_up], expected, [leaf])
