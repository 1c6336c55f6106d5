"""Record every operator's output for the tapped tokens, in bounded memory."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_fp4.diagnostics.align.prefixes import UNTAPPED, Prefixes
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.hooks import before_forward, observed
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel.tensor import own_tokens
from megatron_fp4_kernels.formats.nvfp4 import Quantized
from megatron_fp4_kernels.moe.grouping import Grouping
from megatron_fp4_kernels.runtime.sizes import cdiv

ROLES = tuple(field.name for field in fields(Operators))
# An output row of these roles is one token's heads on this TP rank.
_BY_HEAD = (
    "qkv", "qk_norm", "rope", "attention", "convolution", "delta_gates", "delta_rule",
    "gate_projection", "output_gate",
)  # fmt: skip
# An output row of these roles is one (token, expert) pair. For other roles it is a whole token.
_BY_EXPERT = ("gate_up", "activation", "down")
# A row's key is its token's number, with its expert or its TP rank in this many low bits.
_PART_BITS = 20
_MAX_CODE_BYTES = 1 << 27
_DIGEST_BYTES_AT_ONCE = 1 << 24

# The keys [rows] and values [rows, ...] that one call of an operator recorded.
Chunk = tuple[NDArray[np.int64], NDArray[Any]]
# Keyed by the kind of value ("digests", "routes", "codes" or "scales") and by role.
LayerRecord = dict[tuple[str, str], list[Chunk]]


@contextmanager
def tapped(policy: Policy, prefixes: Prefixes) -> Iterator[dict[int, LayerRecord]]:
    """Tap every operator within the block, and yield this rank's records by layer.

    Every output row is kept as a 64-bit digest. FP4 codes and scales are kept for an evenly spaced
    sample of tokens. The taps synchronise with the host, so CUDA graphs must be off.
    """
    taps = _Taps(policy, prefixes)
    with ExitStack() as stack:
        stack.enter_context(before_forward(policy, taps.identify))
        for layer, operators in policy.operators.items():
            for role in ROLES:
                tap = functools.partial(taps.record, layer, role)
                stack.enter_context(observed(operators, role, tap))
        yield taps.records


class _Taps:
    def __init__(self, policy: Policy, prefixes: Prefixes) -> None:
        self.policy, self.prefixes, architecture = policy, prefixes, policy.architecture
        self.records: dict[int, LayerRecord] = defaultdict(lambda: defaultdict(list))
        values = architecture.layers * (
            architecture.hidden_size + architecture.top_k * architecture.expert_width
        )
        self.code_stride = max(cdiv(len(prefixes) * values, 2 * _MAX_CODE_BYTES), 1)

    def identify(self, tokens: Tensor, context: ForwardContext) -> None:
        """Number the tokens of the forward that is about to run."""
        self.moe = context.moe
        self.numbers = torch.tensor(self.prefixes.identify(tokens, context), device=tokens.device)

    def record(self, layer: int, role: str, output: Any, *arguments: Any) -> None:
        """Record the tapped tokens' rows of one operator's `output`."""
        numbers, parts = self._row_keys(layer, role, arguments[-1])
        rows = (numbers != UNTAPPED).nonzero()[:, 0]
        keys = numbers << _PART_BITS | parts
        if role == "down" and (targets := arguments[-1].targets) is not None:
            output = output[torch.where(numbers != UNTAPPED, targets, 0)]

        def keep(what: str, rows: Tensor, values: Tensor) -> None:
            self.records[layer][what, role].append((keys[rows].cpu().numpy(), values.cpu().numpy()))

        if role == "top_k":
            self._dispatch_numbers(layer, numbers, output[1])
            keep("routes", rows, output[1][rows].sort().values)
        if role == "expert_input" and self.policy.architecture.is_dense:
            self.received = numbers
        if isinstance(output, Quantized):
            output = output.codes, output.scales.view(torch.uint8), output.global_scale
            sampled = rows[numbers[rows] % self.code_stride == 0]
            keep("codes", sampled, output[0][sampled])
            keep("scales", sampled, output[1][sampled])
        tensors = output if isinstance(output, tuple) else (output,)
        keep("digests", rows, torch.stack([_digest(t.detach()[rows]) for t in tensors]).sum(0))

    def _row_keys(self, layer: int, role: str, last_argument: Any) -> tuple[Tensor, Tensor | int]:
        """Return each output row's token number [rows], and its expert, its TP rank or 0."""
        if role in _BY_HEAD:
            return self.numbers, self.policy.pg_collection.tp.rank()
        if role not in _BY_EXPERT:
            return own_tokens(self.numbers, self.policy.pg_collection.tp), 0
        grouping: Grouping = last_argument
        rows = torch.arange(grouping.rows, dtype=torch.int32, device=grouping.offsets.device)
        experts = torch.searchsorted(grouping.offsets, rows, right=True) - 1
        numbers = torch.where(rows < grouping.offsets[-1], self.received[grouping.tokens], UNTAPPED)
        first_expert = self.moe.dispatcher.transport.rank * self.moe.weights[layer].experts
        return numbers, first_expert + experts

    def _dispatch_numbers(self, layer: int, numbers: Tensor, expert_ids: Tensor) -> None:
        """Dispatch the tokens' numbers as the tokens will be, to identify the received rows."""
        exchange = self.moe.dispatcher.new_exchange()
        received = exchange.dispatch(numbers[:, None], expert_ids, self.moe.weights[layer].experts)
        assert isinstance(received, Tensor)
        self.received = received[:, 0]


def _digest(values: Tensor) -> Tensor:
    """Hash each row's bytes by a random linear form modulo 2**64. Returns [rows] int64."""
    if not len(values):
        return values.new_empty(0, dtype=torch.int64)
    # Adding zero turns -0 into 0, since no later operator can tell the two apart.
    data = (values + 0).reshape(len(values), -1).contiguous().view(torch.uint8)
    factors = _factors(data.shape[1], data.device)
    blocks = data.split(max(_DIGEST_BYTES_AT_ONCE // data.shape[1], 1))
    return torch.cat([(block * factors).sum(1) for block in blocks])


@functools.cache
def _factors(count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(count).integers(1 << 63, size=count)).to(device)
