from functools import partial

import pytest
import torch
import torch.nn.functional as F

from megatron_fp4.errors import UserError
from megatron_fp4_kernels.formats.nvfp4 import quantize_reference, unpack_reference
from tests.support.models import policy_for
from tests.support.numbers import (
    DEVICE,
    assert_gradients_match,
    float64_leaf,
    randn,
    relative_error,
)
from tests.support.runs import tiny_config


def exact(rows):
    return (unpack_reference(rows).double() * rows.global_scale[:, None]).to(DEVICE)


def straight_through(x, value):
    return x + (value - x).detach()


def dense_moe(x, router, first, second, activation):
    """Run every expert on every token in float64, rounding to BF16 where the layer does."""

    def rounded(tensor):
        return straight_through(tensor, tensor.bfloat16().double())

    weights, ids = (x @ router.T).topk(2)
    gate, up = rounded(torch.einsum("th,enh->ten", activation(x), first)).chunk(2, -1)
    hidden = activation(rounded(F.silu(gate) * up).flatten(0, 1)).view_as(gate)
    rows = torch.einsum("ten,ehn->teh", hidden, second)[torch.arange(len(x))[:, None], ids]
    return (rows * weights.softmax(-1)[..., None]).sum(1)


def fake_quantize(x):
    return straight_through(x, exact(quantize_reference(x.detach().cpu().bfloat16())))


def layer_and_leaves(*settings):
    """Return a function that runs an MoE layer, its module, its inputs, and float64 copies."""
    policy = policy_for(tiny_config(*settings), trainable=True)
    moe = policy.moe_blocks[0]
    inputs = [
        randn(24, 64).requires_grad_(),
        moe.router.weight,
        moe.gate_up.weight,
        moe.down.weight,
    ]
    return (
        partial(moe, context=policy.moe_context()),
        moe,
        inputs,
        [float64_leaf(tensor) for tensor in inputs],
    )


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-w4a16", "bf16"])
def test_values_and_straight_through_gradients_agree_with_float64(recipe):
    run, moe, inputs, leaves = layer_and_leaves(f"precision.recipe={recipe}")
    matrices = [
        leaf if p.packed is None else straight_through(leaf, exact(p.packed.load()).view_as(leaf))
        for leaf, p in zip(leaves[2:], (moe.gate_up, moe.down), strict=True)
    ]
    expected = dense_moe(
        *leaves[:2], *matrices, fake_quantize if recipe == "nvfp4" else lambda x: x
    )
    out = run(inputs[0])
    assert relative_error(out, expected) < 2**-8
    assert_gradients_match(out, inputs, expected, leaves, 1e-2)


def test_the_original_backward_is_nearer_the_bf16_gradient_than_the_dequantized():
    errors = []
    for backward in ("original", "dequantized"):
        torch.manual_seed(0)
        run, _, inputs, leaves = layer_and_leaves(f"precision.backward={backward}")
        grad = randn(24, 64)
        actual = torch.autograd.grad(run(inputs[0]), inputs, grad)
        wanted = torch.autograd.grad(dense_moe(*leaves, lambda x: x), leaves, grad.double())
        errors.append([relative_error(*pair) for pair in zip(actual, wanted, strict=True)])
    assert all(original < dequantized < 0.4 for original, dequantized in zip(*errors, strict=True))


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-w4a16"])
def test_the_fp8_backward_changes_no_output_and_rounds_gradients_by_a_few_percent(recipe):
    found = []
    for backward in ("dequantized", "fp8"):
        torch.manual_seed(0)
        settings = (f"precision.recipe={recipe}", f"precision.backward={backward}")
        run, _, inputs, _ = layer_and_leaves(*settings)
        out = run(inputs[0])
        found.append((out, *torch.autograd.grad(out, inputs, randn(24, 64))))
    out, x, router, gate_up, down = (relative_error(*pair) for pair in zip(*found, strict=True))
    assert out == 0
    assert all(0.01 < error < 0.06 for error in (x, router, gate_up, down))


def test_the_fp8_backward_is_refused_without_4_bit_weights():
    with pytest.raises(UserError, match="fp8 needs 4-bit weights"):
        tiny_config("precision.recipe=bf16", "precision.backward=fp8")


def test_the_first_and_last_layers_can_stay_in_bf16():
    kept = ("precision.bf16_first_layers=1", "precision.bf16_last_layers=2")
    layers = policy_for(tiny_config("model.layers=5", *kept)).decoder.layers
    assert [layer.mlp.down.packed is None for layer in layers] == [True, False, False, True, True]
