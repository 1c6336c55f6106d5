"""The delta-net's self-check cases. The full batch runs as in training, and parts as in decode."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..delta_net import Placement, StateCache, delta_gates, delta_rule, short_convolution
from ..rowwise.output_gate import gate_heads
from ..rowwise.rms_norm import rms_norm
from .cases import Backward, Case, DeltaNetShape, Forward, Inputs, OperatorShape, gradients

# A decode step's token and its drafts.
_STEP_TOKENS = 3


def delta_net_cases(shape: OperatorShape, net: DeltaNetShape, inputs: Inputs) -> Iterator[Case]:
    rows, randn = inputs.rows, inputs.randn
    x = randn(rows, net.key_heads, 2 + net.values_per_key, net.head_dim)
    weight = randn(x[0].numel(), 1, net.taps)
    heads = net.key_heads * net.values_per_key
    values, z, grad = randn(3, rows, heads, net.head_dim)
    gain = randn(net.head_dim)
    logits = randn(rows, heads, 2).float()
    bias = randn(heads)
    log_rate = torch.linspace(-6, 1, heads, device=inputs.device).bfloat16()
    gates = delta_gates(logits, log_rate, bias)
    attended, attention_gate = randn(2, rows, shape.q_heads_per_kv, shape.head_dim)
    hidden, offset = randn(rows, shape.hidden), randn(shape.hidden)

    @functools.cache
    def placement_of(begin: int, end: int) -> Placement:
        bounds = torch.tensor([0, end - begin, end], dtype=torch.int32, device=inputs.device)
        return Placement.of(bounds[:2], bounds[2:], None, end - begin, end - begin)

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        return short_convolution(x, weight, placement_of(0, rows), None)

    def recurrence(qkv: Tensor, gates: Tensor) -> Tensor:
        return delta_rule(qkv, gates, placement_of(0, rows), None)

    def gated_norm(values: Tensor, z: Tensor, gain: Tensor) -> Tensor:
        return gate_heads(values, z, gain, 1e-6)

    def weighted_cases(kind: str, gain: Tensor, rate: Tensor) -> Iterator[Case]:
        norm = f"{kind}gated norm"
        yield Forward(norm, lambda n: gated_norm(values[:n], z[:n], gain), rows)
        yield Backward(f"{norm}'s backward", lambda: gradients(gated_norm, grad, values, z, gain))
        yield Forward(
            f"{kind}delta-net's gates", lambda n: delta_gates(logits[:n], rate, bias), rows
        )

    qkv = convolve(x, weight)

    def recurrence_backward() -> Sequence[Tensor]:
        qkv_grad, gates_grad = gradients(recurrence, grad, qkv, gates)
        return *qkv_grad.tensor_split((1, 2), 2), *gates_grad.unbind(2)

    yield Forward(
        "zero-centred RMSNorm", lambda n: rms_norm(hidden[:n], offset, 1e-6, True)[0], rows
    )
    yield Forward(
        "output gate", lambda n: gate_heads(attended[:n], attention_gate[:n], None, 0.0), rows
    )
    # A model may store these weights in either dtype, and each compiles to other kernels.
    yield from weighted_cases("", gain, log_rate)
    yield from weighted_cases("FP32 ", gain.float(), log_rate.float())
    yield _single_sequence_case(x, weight, gates, placement_of)
    yield Backward("convolution's backward", lambda: gradients(convolve, x.flip(0), x, weight))
    yield Backward("delta rule's backward", recurrence_backward)


def _single_sequence_case(
    x: Tensor, weight: Tensor, gates: Tensor, placement_of: Callable[[int, int], Placement]
) -> Forward:
    """Compare a whole sequence with a prefill in two chunks, followed by decode steps."""
    addresses = x.new_zeros(4, dtype=torch.int64)
    heads = (x.shape[1], x.shape[2], x.shape[3])
    state = StateCache.allocate(addresses, 1, heads, weight.shape[2], _STEP_TOKENS - 1)

    def forward(begin: int, end: int, cache: StateCache | None) -> Tensor:
        placement, part = placement_of(begin, end), slice(begin, end)
        qkv = short_convolution(x[part], weight, placement, cache)
        out = delta_rule(qkv, gates[part], placement, cache)
        if cache is not None:
            cache.keep(placement, x[part], qkv, gates[part])
        return out

    def run(count: int) -> Tensor:
        if count == len(x):
            return forward(0, count, None)
        bounds = sorted({0, count // 2, max(count - 1 - _STEP_TOKENS, 0), count - 1, count})
        return torch.cat([forward(begin, end, state) for begin, end in pairwise(bounds)])

    return Forward("delta-net", run, len(x))
