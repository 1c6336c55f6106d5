"""The Hopper backward: its plan and its fixed-point sums anywhere, and the whole of it on a GPU."""

from itertools import product

import pytest
import torch

from megatron_fp4_kernels.attention import Sequences, launch, packed_attention
from megatron_fp4_kernels.attention.hopper import fixed_point
from megatron_fp4_kernels.attention.hopper.key_schedule import choose_splits, plan_programs
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, using_path
from tests.support.numbers import BF16_ROUNDING, DEVICE, float64_leaf, randn, relative_error

SMS = 132


def test_the_plan_has_each_key_tile_once_for_each_split_of_the_heads():
    bounds = Sequences.whole([128, 300, 1, 129], DEVICE, [-1, 0, 0, -1]).bounds
    programs = plan_programs(bounds, all_splits=6, heads=2, multiprocessors=4)
    tiles_and_starts = [(0, 0), (0, 128), (1, 128), (2, 128), (0, 428), (0, 429), (1, 429)]
    expected = [(split, *rest) for split, rest in product(range(6), tiles_and_starts)]
    assert sorted(map(tuple, programs[:, :3].tolist())) == sorted(expected)


@pytest.mark.parametrize(
    ("lengths", "splits"), [([512] * 32, 1), ([2048] * 8, 2), ([16384], 4), ([1024], 8)]
)
def test_heads_are_split_for_long_sequences_and_for_too_few_programs(lengths, splits):
    assert choose_splits(Sequences.whole(lengths, DEVICE).bounds, 4, 8, SMS) == splits


def test_the_fixed_point_range_is_the_bound_of_each_row_channel_and_group():
    lengths, head_dim = [128, 5, 3], 64
    sequences = Sequences.whole(lengths, DEVICE, [-1, 0, -1])
    qkv, out = randn(sum(lengths), 1, 4, head_dim), randn(sum(lengths), 1, 2, head_dim)
    qkv[130, 0, 2, 7], qkv[-3:] = 1000, qkv[-3:] / 100
    grad = randn(*out.shape) * (randn(len(out), 1, 2, 1) * 5).exp()
    buffers = fixed_point.prepare(
        grad, qkv, out, torch.zeros(2, len(out), device=DEVICE), sequences
    )
    buffers.sums.fill_(1 << 30)
    partials, result = randn(len(out), 1, 3, 2, head_dim), torch.empty_like(qkv)
    fixed_point.finish(buffers, partials, result, sequences, 0.5)

    for group in (slice(133), slice(133, None)):
        keys, values = qkv[group, 0, 2:].double().unbind(1)
        rows = grad[group].double().norm(dim=-1, keepdim=True)
        bound = rows * values.norm(dim=1).max() * keys.abs().amax(0)
        torch.testing.assert_close(result[group, :, :2].double(), 0.5 * bound, rtol=0.01, atol=0)
    assert relative_error(result[:, :, 2:], partials.double().sum(2)) < BF16_ROUNDING


def small_rows(qkv, grad):
    grad *= 10.0 ** -torch.randint(14, (*grad.shape[:3], 1), device=DEVICE)


def outliers(qkv, grad):
    """Give the keys a large channel that the queries ignore, and one token a large value."""
    qkv[:, :, -2, 5] *= 300
    qkv[:, :, :-2, 5] /= 300
    qkv[3, :, -1] *= 30


def sharp_attention(qkv, grad):
    qkv[:, :, :-2] *= 6


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "prefixes", "change"),
    [
        ([16384], None, None),
        ([2048, 900, 1, 333], [-1, 0, 0, 0], small_rows),
        ([4000, 70], None, outliers),
        ([1500], None, sharp_attention),
    ],
)
def test_each_rows_error_from_float64_is_that_of_two_passes(monkeypatch, lengths, prefixes, change):
    qkv, grad = randn(sum(lengths), 1, 4, 128), randn(sum(lengths), 1, 2, 128)
    if change:
        change(qkv, grad)

    def gradient(leaf):
        out = packed_attention(leaf, Sequences.whole(lengths, DEVICE, prefixes), 128**-0.5)
        return torch.autograd.grad(out, leaf, grad.to(out.dtype))[0]

    with using_path(KernelPath.REFERENCE):
        exact = gradient(float64_leaf(qkv))
    one_pass = gradient(qkv.requires_grad_())
    assert torch.equal(gradient(qkv), one_pass)
    monkeypatch.setattr(launch, "is_hopper", lambda device: False)
    # The outlier channel would hide the others' error.
    ours, theirs = ((found - exact)[..., 6:].norm(dim=-1) for found in (one_pass, gradient(qkv)))
    rounding = BF16_ROUNDING / 4 * exact[..., 6:].norm(dim=-1)
    assert (ours.square().sum(0) < 1.2**2 * theirs.square().sum(0)).all()
    # A sequence's first query has a gradient of zero, so its error is all noise.
    assert (ours > 2 * torch.maximum(theirs, rounding)).sum() <= 2 * len(lengths)
