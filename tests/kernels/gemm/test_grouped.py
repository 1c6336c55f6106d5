from dataclasses import replace

import pytest
import torch
import triton.language as tl

from megatron_fp4_kernels.formats.fp8 import to_fp8
from megatron_fp4_kernels.formats.nvfp4 import (
    global_scale_for,
    quantize_reference,
    unpack_reference,
)
from megatron_fp4_kernels.formats.quantize import quantize
from megatron_fp4_kernels.gemm import fp8_gradient
from megatron_fp4_kernels.gemm.grouped import (
    empty_weights,
    grouped_gemm,
    input_gradient,
    weight_gradient,
)
from megatron_fp4_kernels.moe.grouping import group_by_expert, group_by_expert_reference
from megatron_fp4_kernels.moe.swiglu import swiglu_quantized
from megatron_fp4_kernels.selfcheck import order_sensitive
from tests.support.numbers import BF16_ROUNDING, DEVICE, GPU, randn, relative_error

COUNTS = [1, 15, 0, 17, 129, 0]
PADDING_SLOTS = 30
SHAPES = [(48, 80), (1536, 2048), (2048, 768)] if GPU else [(272, 144)]


def ragged_ids():
    ids = torch.arange(len(COUNTS)).repeat_interleave(torch.tensor(COUNTS))
    ids = torch.cat((ids, torch.full((PADDING_SLOTS,), -1)))
    return ids[torch.randperm(len(ids))].view(-1, 2).to(DEVICE, torch.int32)


def grouping_for(ids, mean_rows):
    """Group `ids` with the tile height that `mean_rows` rows an expert would get."""
    return group_by_expert(ids, len(COUNTS), expected_rows=mean_rows * len(COUNTS))


def dequantize64(rows):
    return unpack_reference(rows).double() * rows.global_scale.double()[:, None]


def operands(recipe, x, matrices):
    """Return the GEMM's operands under `recipe`, and then their values in float64."""
    if recipe == "bf16":
        return x, matrices, x.double(), matrices.double()
    weights = empty_weights(matrices.shape, DEVICE, fp4_activations=recipe == "w4a4")
    global_scale = global_scale_for(matrices.abs().amax((1, 2))).repeat_interleave(
        matrices.shape[1]
    )
    weights.store(quantize_reference(matrices.flatten(0, 1), global_scale))
    weights64 = dequantize64(weights.load()).view(matrices.shape)
    if recipe == "w4a16":
        return x, weights, x.double(), weights64
    rows = quantize_reference(x)
    return replace(rows, unpacked=unpack_reference(rows)), weights, dequantize64(rows), weights64


def per_expert(rows, matrices):
    parts = rows[: sum(COUNTS)].split(COUNTS)
    return torch.cat([part @ matrix for part, matrix in zip(parts, matrices, strict=True)])


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(1, 1, 1), (50, 2, 6), (700, 8, 12)])
def test_grouping_sorts_slots_stably_by_expert(path, tokens, top_k, experts):
    ids = torch.randint(-1, experts, (tokens, top_k), dtype=torch.int32)
    grouping = group_by_expert(ids.to(DEVICE), experts)
    slots = [s for e in range(experts) for s, i in enumerate(ids.flatten().tolist()) if i == e]
    assert grouping.slots.tolist() == slots + [0] * (ids.numel() - len(slots))
    assert grouping.offsets.diff().tolist() == [int((ids == e).sum()) for e in range(experts)]
    expected = group_by_expert_reference(ids, experts, ids.numel())
    assert torch.equal(grouping.positions.cpu(), expected.positions)
    assert torch.equal(grouping.tokens.cpu(), expected.tokens)


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("recipe", ["w4a4", "w4a16", "bf16"])
@pytest.mark.parametrize(("columns", "depth"), SHAPES)
def test_grouped_gemm_gives_the_same_bits_at_every_tile_height_and_matches_float64(
    monkeypatch, fp4_path, columns, depth, recipe, gather
):
    ids, valid_rows = ragged_ids(), sum(COUNTS)
    x = randn(len(ids) if gather else ids.numel(), depth)
    x, matrices = order_sensitive(x, randn(len(COUNTS), columns, depth))
    x[valid_rows:] = torch.nan
    x, weights, x64, weights64 = operands(recipe, x, matrices)
    outputs = []
    for mean_rows in (8, 16, 32, 200) if GPU else (8, 32, 200):
        grouping = grouping_for(ids, mean_rows)
        outputs.append(grouped_gemm(x, weights, grouping, gather=gather)[:valid_rows])
    if GPU:  # Hopper uses its own kernels for packed weights, so run the portable ones too.
        monkeypatch.setattr("megatron_fp4_kernels.gemm.grouped.is_hopper", lambda device: False)
        for mean_rows in (8, 16, 32, 200):
            grouping = grouping_for(ids, mean_rows)
            outputs.append(grouped_gemm(x, weights, grouping, gather=gather)[:valid_rows])
    expected = per_expert(x64[grouping.tokens] if gather else x64, weights64.mT)
    assert relative_error(outputs[0], expected) < BF16_ROUNDING / 2
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize("recipe", ["w4a4", "bf16"])
def test_scatter_moves_rows_to_their_targets_without_changing_bits(path, recipe):
    ids, (columns, depth) = ragged_ids(), SHAPES[-1]
    x, weights, *_ = operands(recipe, randn(ids.numel(), depth), randn(len(COUNTS), columns, depth))
    targets = torch.randperm(ids.numel(), dtype=torch.int32).view_as(ids).to(DEVICE)
    for mean_rows in (8, 16, 32, 200) if GPU else (32, 200):
        grouping = group_by_expert(ids, len(COUNTS), None, mean_rows * len(COUNTS), targets)
        plain, scattered = (grouped_gemm(x, weights, grouping, scatter=s) for s in (False, True))
        assert torch.equal(scattered[targets[ids >= 0]], plain[grouping.positions[ids >= 0]])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 100])
def test_a_gemm_that_loads_its_weights_early_still_waits_for_its_rows(tokens):
    """Each replay has new routes and rows, so one that read too early would get the old ones."""
    experts, shapes = 128, ((1536, 2048), (2048, 768))
    gate_up, down = (empty_weights((experts, *s), DEVICE, fp4_activations=True) for s in shapes)
    for weights in (gate_up, down):
        weights.quantize_from(randn(*weights.shape))
    x, ids = randn(tokens, 2048), torch.zeros(tokens, 8, dtype=torch.int32, device=DEVICE)

    def run(follows_gemm):
        grouping = group_by_expert(ids, experts)
        hidden = swiglu_quantized(grouped_gemm(quantize(x), gate_up, grouping, gather=True))
        return grouped_gemm(hidden, down, grouping, follows_gemm=follows_gemm)

    run(True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        early = run(True)
    for _ in range(20):
        x.normal_()
        ids.random_(experts)
        graph.replay()
        assert torch.equal(early, run(False))


@pytest.mark.parametrize("recipe", ["w4a4", "w4a16", "bf16"])
def test_order_sensitive_operands_reveal_a_changed_reduction_order(recipe):
    x, matrices = order_sensitive(randn(8, 512), randn(1, 32, 512))
    *_, x64, weights64 = operands(recipe, x, matrices)
    products = x64[:, None] * weights64[0]

    def summed_in_groups_of(size):
        total = torch.zeros(8, 32, device=DEVICE)
        for group in products.split(size, -1):
            total += group.sum(-1)
        return total.bfloat16()

    assert (summed_in_groups_of(16) != summed_in_groups_of(32)).float().mean() > 0.2


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("recipe", ["w4a4", "bf16", "fp8"])
@pytest.mark.parametrize(("columns", "depth"), SHAPES)
def test_the_input_gradient_agrees_with_float64(path, columns, depth, recipe, gather):
    ids, valid_rows = ragged_ids(), sum(COUNTS)
    grouping = grouping_for(ids, 200 if gather else 32)
    grad = randn(len(ids) if gather else grouping.rows, columns)
    grad *= (randn(len(grad), 1) * 3 - 20).exp()
    _, weights, _, weights64 = operands(recipe, grad, randn(len(COUNTS), columns, depth))
    grad[valid_rows:] = torch.nan
    expected = per_expert((grad[grouping.tokens] if gather else grad).double(), weights64)
    actual = input_gradient(
        to_fp8(grad) if recipe == "fp8" else grad, weights, grouping, gather=gather
    )
    errors = (actual[:valid_rows] - expected).norm(dim=1) / expected.norm(dim=1)
    # Three mantissa bits round by 2.6% on average, and both operands are rounded.
    assert errors.max() < (0.06 if recipe == "fp8" else BF16_ROUNDING)
    assert errors.mean() < (0.04 if recipe == "fp8" else BF16_ROUNDING / 2)


@pytest.mark.parametrize("gather_x", [False, True])
@pytest.mark.parametrize(("columns", "depth"), SHAPES)
def test_the_weight_gradient_agrees_with_float64_and_ignores_padding_rows(
    path, columns, depth, gather_x
):
    ids, valid_rows = ragged_ids(), sum(COUNTS)
    grouping = grouping_for(ids, 200)
    by_token, by_row = randn(len(ids), depth), randn(grouping.rows, columns)
    by_row[valid_rows:] = torch.nan
    parts64 = (
        part[:valid_rows].double().split(COUNTS) for part in (by_row, by_token[grouping.tokens])
    )
    expected = torch.stack([left.T @ right for left, right in zip(*parts64, strict=True)])
    grad, x = (by_row, by_token) if gather_x else (by_token, by_row)
    total = torch.ones(len(COUNTS), grad.shape[1], x.shape[1], device=DEVICE)
    for experts in (range(1), range(1, len(COUNTS))):
        weight_gradient(total, grad, x, grouping, gather_x=gather_x, experts=experts)
    assert relative_error(total, (expected if gather_x else expected.mT) + 1) < 1e-5


@pytest.mark.parametrize("gather_x", [False, True])
@pytest.mark.parametrize(("columns", "depth"), SHAPES)
def test_the_fp8_weight_gradient_adds_no_rounding_and_scales_each_expert_alone(
    monkeypatch, path, columns, depth, gather_x
):
    if not GPU:  # The expert of 129 rows then needs two sums. A GPU keeps its compiled kernel.
        monkeypatch.setattr(fp8_gradient, "_LONGEST_SUM", tl.constexpr(1))
    ids, valid_rows = ragged_ids(), sum(COUNTS)
    grouping = grouping_for(ids, 200)
    by_token = randn(len(ids), depth) * randn(len(ids), 1).exp()
    by_row = randn(grouping.rows, columns) * randn(grouping.rows, 1).exp()
    by_row[: sum(COUNTS[:2])] *= 1e-9
    by_row[valid_rows:] = torch.nan
    by_token, by_row = to_fp8(by_token), to_fp8(by_row)
    rows64, tokens64 = (v.double() * scales[:, None] for v, scales in (by_row, by_token))
    parts64 = (part[:valid_rows].split(COUNTS) for part in (rows64, tokens64[grouping.tokens]))
    grad, x = (by_row, by_token) if gather_x else (by_token, by_row)
    total = torch.zeros(len(COUNTS), grad.values.shape[1], x.values.shape[1], device=DEVICE)
    for experts in (range(0), range(3), range(3, len(COUNTS))):
        weight_gradient(total, grad, x, grouping, gather_x=gather_x, experts=experts)
    for actual, left, right in zip(total if gather_x else total.mT, *parts64, strict=True):
        assert (actual - left.T @ right).norm() <= 2e-3 * (left.T @ right).norm()
