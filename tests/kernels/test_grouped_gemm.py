from dataclasses import replace

import pytest
import torch

from megatron_fp4_kernels.grouped_gemm import (
    empty_weights,
    grouped_gemm,
    input_gradient,
    weight_gradient,
)
from megatron_fp4_kernels.grouping import group_by_expert, group_by_expert_reference
from megatron_fp4_kernels.nvfp4 import outer_scale, quantize_reference, unpack_reference
from tests.support.numbers import BF16_ROUNDING, DEVICE, GPU, randn, relative_error

COUNTS = [1, 15, 0, 17, 129, 0]
SPARE = 30
SHAPES = [(48, 80), (1536, 2048), (2048, 768)] if GPU else [(272, 144)]


def ragged_ids():
    ids = torch.arange(len(COUNTS)).repeat_interleave(torch.tensor(COUNTS))
    ids = torch.cat((ids, torch.full((SPARE,), -1)))
    return ids[torch.randperm(len(ids))].view(-1, 2).to(DEVICE, torch.int32)


def groups_with_tiles_of(ids, mean_rows):
    return group_by_expert(ids, len(COUNTS), expected_rows=mean_rows * len(COUNTS))


def exact(rows):
    return unpack_reference(rows).double() * rows.outer.double()[:, None]


def operands(recipe, x, matrices):
    """What the GEMM takes under `recipe`, and the same in float64."""
    if recipe == "bf16":
        return x, matrices, x.double(), matrices.double()
    weights = empty_weights(matrices.shape, DEVICE, fp4_activations=recipe == "w4a4")
    outer = outer_scale(matrices.abs().amax((1, 2))).repeat_interleave(matrices.shape[1])
    weights.store(quantize_reference(matrices.flatten(0, 1), outer))
    wide_weights = exact(weights.load()).view(matrices.shape)
    if recipe == "w4a16":
        return x, weights, x.double(), wide_weights
    rows = quantize_reference(x)
    return replace(rows, unpacked=unpack_reference(rows)), weights, exact(rows), wide_weights


def per_expert(rows, matrices):
    parts = rows[: sum(COUNTS)].split(COUNTS)
    return torch.cat([part @ matrix for part, matrix in zip(parts, matrices, strict=True)])


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(1, 1, 1), (50, 2, 6), (700, 8, 12)])
def test_grouping_sorts_slots_stably_by_expert(path, tokens, top_k, experts):
    ids = torch.randint(-1, experts, (tokens, top_k), dtype=torch.int32)
    groups = group_by_expert(ids.to(DEVICE), experts)
    slots = [s for e in range(experts) for s, i in enumerate(ids.flatten().tolist()) if i == e]
    assert groups.slots.tolist() == slots + [0] * (ids.numel() - len(slots))
    assert groups.offsets.diff().tolist() == [int((ids == e).sum()) for e in range(experts)]
    expected = group_by_expert_reference(ids, experts, ids.numel())
    assert torch.equal(groups.positions.cpu(), expected.positions)
    assert torch.equal(groups.tokens.cpu(), expected.tokens)


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("recipe", ["w4a4", "w4a16", "bf16"])
@pytest.mark.parametrize(("columns", "depth"), SHAPES)
def test_every_tile_gives_the_same_bits_and_agrees_with_float64(
    fp4_path, columns, depth, recipe, gather
):
    ids, real = ragged_ids(), sum(COUNTS)
    x = randn(len(ids) if gather else ids.numel(), depth) * randn(1, depth).exp()
    x[real:] = torch.nan
    x, weights, wide_x, wide_weights = operands(recipe, x, randn(len(COUNTS), columns, depth))
    outputs = []
    for mean_rows in (1, 8, 16, 32, 200) if GPU else (8, 32, 200):
        groups = groups_with_tiles_of(ids, mean_rows)
        outputs.append(grouped_gemm(x, weights, groups, gather=gather)[:real])
    expected = per_expert(wide_x[groups.tokens] if gather else wide_x, wide_weights.mT)
    assert relative_error(outputs[0], expected) < BF16_ROUNDING / 2
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("recipe", ["w4a4", "bf16"])
@pytest.mark.parametrize(("columns", "depth"), SHAPES)
def test_gradients_agree_with_float64_and_ignore_spare_rows(path, columns, depth, recipe, gather):
    ids, real = ragged_ids(), sum(COUNTS)
    groups = groups_with_tiles_of(ids, 200 if gather else 32)
    grad, x = randn(len(ids) if gather else groups.rows, columns), randn(groups.rows, depth)
    _, weights, _, wide_weights = operands(recipe, x, randn(len(COUNTS), columns, depth))
    grad[real:], x[real:] = torch.nan, torch.nan
    wide_grad = (grad[groups.tokens] if gather else grad).double()[:real]

    x_grad = input_gradient(grad, weights, groups, gather=gather)[:real]
    assert relative_error(x_grad, per_expert(wide_grad, wide_weights)) < BF16_ROUNDING / 2

    total = torch.ones(len(COUNTS), columns, depth, device=DEVICE)
    weight_gradient(total, grad, x, groups, gather_grad=gather)
    parts = zip(wide_grad.split(COUNTS), x[:real].double().split(COUNTS), strict=True)
    expected = torch.stack([g.T @ rows for g, rows in parts])
    assert relative_error(total, expected + 1) < 1e-5
    swapped = torch.zeros(len(COUNTS), depth, columns, device=DEVICE)
    weight_gradient(swapped, x, grad, groups, gather_x=gather)
    assert relative_error(swapped, expected.mT) < 1e-5
