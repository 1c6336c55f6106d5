from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from megatron_fp4_kernels.delta_net import (
    Placement,
    StateCache,
    delta_gates,
    delta_rule,
    short_convolution,
)
from megatron_fp4_kernels.rowwise.output_gate import gate_heads
from tests.support.numbers import (
    BF16_ROUNDING,
    DEVICE,
    GPU,
    assert_gradients_match,
    float64_leaf,
    randn,
    relative_error,
)

HEADS = (2, 4, 128) if GPU else (1, 4, 16)
VALUE_HEADS, TAPS = 2 * HEADS[0], 4


def placement(lengths, kv_lengths=None, slots=None, padding=0):
    cu_seqlens, kv_lengths, slots = (
        torch.tensor(values, dtype=torch.int32, device=DEVICE)
        for values in (
            [0, *accumulate(lengths)],
            kv_lengths or lengths,
            slots or [0] * len(lengths),
        )
    )
    return Placement.of(cu_seqlens, kv_lengths, slots, sum(lengths) + padding, max(lengths))


def random_gates(tokens):
    """Return gates whose heads range from decay over many chunks to decay in a few tokens."""
    beta, strength = torch.rand(2, tokens, VALUE_HEADS)
    return torch.stack((beta, -strength * torch.logspace(-2, 0, VALUE_HEADS)), -1).to(DEVICE)


def token_by_token(qkv, gates):
    q, k = (qkv[:, :, part].repeat_interleave(2, 1)[:, :, None] for part in (0, 1))
    v, (beta, g) = qkv[:, :, 2:].flatten(1, 2)[:, :, None], gates[..., None, None].unbind(2)
    state, outputs = qkv.new_zeros(VALUE_HEADS, qkv.shape[3], qkv.shape[3]), []
    for t in range(len(qkv)):
        state = state * g[t].exp()
        state = state + k[t].mT @ (beta[t] * (v[t] - k[t] @ state))
        outputs.append((q[t] @ state)[:, 0])
    return torch.stack(outputs)


# Before 3.7.1, Triton can miscompile a transposed product on Hopper at some widths only.
@pytest.mark.parametrize(
    ("dim", "lengths"),
    [(HEADS[2], [131, 1, 64]), *((dim, [70]) for dim in ((16, 32, 64, 128) if GPU else (128,)))],
)
def test_the_chunked_delta_rule_matches_the_recurrence_on_each_packed_sequence(path, dim, lengths):
    # Keys that resemble each other make the triangular system far from the identity.
    qkv = F.normalize(randn(sum(lengths), *HEADS[:2], dim).float() + 0.5, dim=-1).bfloat16()
    inputs = [qkv.requires_grad_(), random_gates(len(qkv)).requires_grad_()]
    leaves = [float64_leaf(tensor) for tensor in inputs]
    expected = torch.cat(list(map(token_by_token, *(leaf.split(lengths) for leaf in leaves))))
    out = delta_rule(*inputs, placement(lengths), None)
    assert relative_error(out, expected) < 2 * BF16_ROUNDING
    assert_gradients_match(out, inputs, expected, leaves, 3 * BF16_ROUNDING)


def test_the_convolution_and_its_gradients_agree_with_conv1d_on_each_sequence(path):
    lengths, channels = [19, 2, 14], torch.Size(HEADS).numel()
    inputs = [randn(35, *HEADS).requires_grad_(), randn(channels, 1, TAPS).requires_grad_()]
    leaves = x, weight = [float64_leaf(tensor) for tensor in inputs]
    padded = [F.pad(rows.flatten(1).T, (TAPS - 1, 0)) for rows in x.split(lengths)]
    sums = torch.cat([F.conv1d(rows, weight, groups=channels).T for rows in padded])
    q, k, v = F.silu(sums).view(x.shape).tensor_split((1, 2), 2)
    expected = torch.cat((F.normalize(q, dim=-1) / HEADS[2] ** 0.5, F.normalize(k, dim=-1), v), 2)
    out = short_convolution(*inputs, placement(lengths), None)
    for part in range(3):
        assert relative_error(out[:, :, part], expected[:, :, part]) < BF16_ROUNDING
    assert_gradients_match(out, inputs, expected, leaves)


@pytest.mark.parametrize("rate_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_gates_stay_accurate_for_slowly_decaying_heads(path, rate_dtype):
    inputs = [randn(9, 4, 2, scale=8, dtype=torch.float32), randn(4, dtype=rate_dtype), randn(4)]
    leaves = logits, log_rate, bias = [float64_leaf(tensor.requires_grad_()) for tensor in inputs]
    g = -log_rate.exp() * (logits[..., 1] + bias).exp().log1p()
    out, expected = delta_gates(*inputs), torch.stack((logits[..., 0].sigmoid(), g), -1)
    assert torch.allclose(out.double(), expected, rtol=1e-4, atol=0)
    assert_gradients_match(out, inputs, expected, leaves)


@pytest.mark.parametrize("gain_dtype", [None, torch.bfloat16, torch.float32], ids=str)
def test_an_output_gate_and_its_gradients_agree_with_float64(path, gain_dtype):
    inputs = [randn(19, 2, 32), randn(19, 2, 32)]
    inputs += [randn(32, dtype=gain_dtype)] if gain_dtype else []
    leaves = x, gate, *gain = [float64_leaf(tensor.requires_grad_()) for tensor in inputs]
    expected = F.rms_norm(x, (32,), *gain, 0.1) * F.silu(gate) if gain else x * gate.sigmoid()
    out = gate_heads(*inputs[:2], inputs[2] if gain else None, 0.1)
    assert relative_error(out, expected) < BF16_ROUNDING
    assert_gradients_match(out, inputs, expected, leaves)


def test_cached_steps_equal_the_whole_sequence_after_discarded_steps_and_rejected_drafts(path):
    x, gates = randn(196, *HEADS), random_gates(196)
    weight = randn(x[0].numel(), 1, TAPS)
    cache = StateCache.allocate(x.new_zeros(4, dtype=torch.int64), 2, HEADS, TAPS, drafts=3)
    for memory in (cache.inputs, cache.qkv, cache.gates, cache.states):
        memory.fill_(torch.nan)

    def run(x, gates, step_placement, cache):
        qkv = short_convolution(x, weight, step_placement, cache)
        out = delta_rule(qkv, gates, step_placement, cache)
        if cache:
            cache.keep(step_placement, x, qkv, gates)
        return out

    expected_out = run(x, gates, placement([196]), None)
    # A step takes `count` tokens, of which the first `accepted` are right and the rest are random.
    steps = [(2, 2), (60, 60), (4, 1), (1, 0), (1, 1), (4, 0), (1, 1), (127, 127), (4, 4)]
    done = 0
    for count, accepted in steps:
        # A padding sequence in the same slot precedes the real one, and a padding token follows it.
        step_x, step_gates = randn(count + 2, *HEADS), random_gates(count + 2)
        in_step, in_sequence = slice(1, 1 + accepted), slice(done, done + accepted)
        step_x[in_step], step_gates[in_step] = x[in_sequence], gates[in_sequence]
        step_placement = placement([1, count], [0, done + count], [1, 1], padding=1)
        out = run(step_x, step_gates, step_placement, cache)
        assert torch.equal(out[in_step], expected_out[in_sequence]), done
        assert not out[[0, -1]].any()
        done += accepted
    assert done == len(x)
