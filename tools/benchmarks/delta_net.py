"""One delta-net layer of Qwen3.5-35B-A3B, without its projections, against flash-linear-attention.

Both sides run the convolution, the norms of queries and keys, the gates, the delta rule and the
gated norm. Both are timed inside CUDA graphs, because the baseline's training is host-bound.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatron_fp4.errors import MismatchError
from megatron_fp4_kernels.delta_net import (
    CHUNK,
    Placement,
    StateCache,
    delta_gates,
    delta_rule,
    short_convolution,
)
from megatron_fp4_kernels.rowwise.output_gate import gate_heads
from tools.benchmarks.fla_delta_net import FLADeltaNet
from tools.benchmarks.measure import Row, format_range, graph_seconds, profiled

KEY_HEADS, VALUE_HEADS, DIM, TAPS = 16, 32, 128, 4
HEADS = (KEY_HEADS, 2 + VALUE_HEADS // KEY_HEADS, DIM)
CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * DIM
TRAINING_TOKENS, DECODE_BATCH = 8192, 64
_MAX_RELATIVE_ERROR = 0.05
Work = Callable[[], object]


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


@dataclass
class Layer:
    """The weights, and the projections' outputs for some tokens."""

    x: Tensor
    logits: Tensor
    z: Tensor
    weights: tuple[Tensor, Tensor, Tensor, Tensor]

    def rows(self, index: Tensor | slice) -> "Layer":
        return Layer(self.x[index], self.logits[index], self.z[index], self.weights)

    def ours(self, placement: Placement, cache: StateCache | None = None) -> Tensor:
        taps, log_rate, bias, gain = self.weights
        qkv = short_convolution(self.x, taps, placement, cache)
        gates = delta_gates(self.logits, log_rate, bias)
        heads = delta_rule(qkv, gates, placement, cache)
        if cache is not None:
            cache.keep(placement, self.x, qkv, gates)
        return gate_heads(heads, self.z, gain, 1e-6)

    def fla(self) -> FLADeltaNet:
        return FLADeltaNet(self.x, self.logits, self.z, self.weights)


def run(arguments: Namespace) -> Iterator[Row]:
    torch.manual_seed(0)
    layer = Layer(
        _random(TRAINING_TOKENS, *HEADS),
        _random(TRAINING_TOKENS, VALUE_HEADS, 2, dtype=torch.float32),
        _random(TRAINING_TOKENS, VALUE_HEADS, DIM),
        (_random(CHANNELS, 1, TAPS), _random(VALUE_HEADS), _random(VALUE_HEADS), _random(DIM)),
    )
    workloads = {
        f"forward and backward of {TRAINING_TOKENS} tokens": _training(layer),
        f"decode at batch {DECODE_BATCH}": _decode(layer),
    }
    for name, sides in workloads.items():
        ours, fla = ([1e6 * graph_seconds(w) for _ in range(arguments.runs)] for w in sides)
        ratios = np.divide(ours, fla)
        yield {
            "work": name,
            "ours µs": format_range(ours),
            "FLA µs": format_range(fla),
            "ratio": format_range(ratios),
        }
    # Profile last, because launches stay slower once the profiler has run.
    if arguments.profile:
        for name, sides in workloads.items():
            for side, work in zip(("ours", "FLA"), sides, strict=True):
                with profiled(f"{name}, {side}"):
                    work()


def _placement(lengths: list[int], kv_lengths: list[int]) -> Placement:
    cu_seqlens = torch.tensor([0, *lengths], device="cuda").cumsum(0)
    ends = torch.tensor(kv_lengths, device="cuda", dtype=torch.int32)
    slots = torch.arange(len(lengths), device="cuda")
    return Placement.of(cu_seqlens, ends, slots, sum(lengths), max(lengths))


def _training(layer: Layer) -> tuple[Work, Work]:
    """Return our forward and backward and the baseline's, once their outputs agree."""
    whole, grad = _placement([len(layer.x)], [len(layer.x)]), torch.randn_like(layer.z)
    leaves = (layer.x, layer.logits, layer.z, *layer.weights)
    fla = layer.fla()
    with torch.no_grad():
        expected = layer.ours(whole).float()
        if not (fla.sequence() - expected).norm() < _MAX_RELATIVE_ERROR * expected.norm():
            raise MismatchError(
                "The baseline computes a different function, so the timing is invalid."
            )
    return (
        lambda: torch.autograd.grad(layer.ours(whole), leaves, grad),
        lambda: torch.autograd.grad(fla.sequence(), fla.leaves, grad),
    )


@torch.no_grad()
def _decode(layer: Layer) -> tuple[Work, Work]:
    """Return our decode step and the baseline's, with requests at every offset within a chunk."""
    lengths = [CHUNK + 1 + request % CHUNK for request in range(DECODE_BATCH)]
    packed = layer.rows(slice(sum(lengths)))
    last = torch.tensor(lengths, device="cuda").cumsum(0) - 1
    is_prompt = torch.ones(sum(lengths), dtype=torch.bool, device="cuda").index_fill(0, last, False)
    cache = StateCache.allocate(last.new_zeros(4), DECODE_BATCH, HEADS, TAPS, 0)
    prompts = [length - 1 for length in lengths]
    packed.rows(is_prompt).ours(_placement(prompts, prompts), cache)
    step = packed.rows(last)
    ours = partial(torch.no_grad()(step.ours), _placement([1] * DECODE_BATCH, lengths), cache)
    if not torch.equal(ours(), packed.ours(_placement(lengths, lengths))[last]):
        raise MismatchError("Decode and training differ, so the timing is invalid.")
    return ours, step.fla().decoder()
