"""The LM head's log-probs, over a vocabulary that TP divides, a block of tokens at a time.

A log-prob's gradient by its logits is known in the forward, and is half their size. So the forward
keeps that, for as many tokens as it may. The backward computes the other tokens' logits again.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_fp4.parallel.tensor import gather_columns
from megatron_fp4_kernels.gemm.linear import (
    add_linear_weight_gradient,
    linear_forward,
    linear_input_gradient,
)
from megatron_fp4_kernels.runtime.gradients import accumulate
from megatron_fp4_kernels.runtime.sizes import round_up
from megatron_fp4_kernels.vocabulary.logprobs import (
    CHUNK,
    LogProbs,
    chunk_statistics,
    empty_logit_gradient,
    fold_chunks,
    logit_gradient,
)

# Half a GiB of logits in FP32 and 2 GiB of gradients in BF16, but less for the CPU's float64.
LOGITS_AT_ONCE = {"cuda": 1 << 27, "cpu": 1 << 24}
LOGIT_GRADIENTS_AT_ONCE = {"cuda": 1 << 30, "cpu": 1 << 24}


def padded_vocabulary(vocab_size: int, tp: int) -> int:
    """Every rank holds whole chunks, so rank boundaries never cut a sum."""
    return round_up(vocab_size, CHUNK * tp)


def head_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scale: float,
    vocab_size: int,
    group: dist.ProcessGroup,
) -> tuple[Tensor, Tensor]:
    """The log-probs of `targets` [rows] after `hidden` [rows, H], and the rows' entropies.

    `weight` is this rank's rows of the head. The gradient of `hidden` is this rank's part of it.
    """
    shard = _Shard(weight, scale, vocab_size, group)
    differentiable = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return _HeadLogProbs.apply(hidden, weight, targets, shard, differentiable)


class _Shard(NamedTuple):
    """This rank's part of the head."""

    weight: Tensor
    scale: float
    vocab_size: int
    group: dist.ProcessGroup

    @property
    def first_column(self) -> int:
        return self.group.rank() * len(self.weight)

    @property
    def real_columns(self) -> int:
        return min(max(self.vocab_size - self.first_column, 0), len(self.weight))

    def blocks(self, rows: int, at_once: dict[str, int]) -> list[slice]:
        """The short block comes first, since the last one's gradient is kept for the backward."""
        most = max(at_once[self.weight.device.type] // len(self.weight), 1)
        if most > 128:
            most -= most % 128  # Whole GEMM tiles.
        # A few leftover rows join the first block: alone, they would compile a small-batch GEMM.
        starts = range(rows - most, most // 8, -most)[::-1]
        return [slice(*edges) for edges in pairwise([0, *starts, rows])]

    def logprobs(self, hidden: Tensor, targets: Tensor, gradient: Tensor | None) -> LogProbs:
        """Of one block. It also fills `gradient`, if there is one."""
        logits, width = linear_forward(hidden, self.weight, torch.float32), len(self.weight)
        candidates = gather_columns(logits.gather(1, targets[:, None] % width), self.group)
        chosen = candidates.gather(1, targets[:, None] // width)[:, 0]
        statistics = chunk_statistics(logits, self.scale, self.real_columns)
        statistics = gather_columns(statistics, self.group)
        result = fold_chunks(statistics, chosen, self.scale, self.vocab_size)
        if gradient is not None:
            self._differentiate(logits, targets, result.lse, gradient)
        return result

    def recompute_gradient(self, hidden: Tensor, targets: Tensor, lse: Tensor) -> Tensor:
        gradient = empty_logit_gradient(len(hidden), len(self.weight), hidden.device)
        for block in self.blocks(len(hidden), LOGITS_AT_ONCE):
            logits = linear_forward(hidden[block], self.weight, torch.float32)
            self._differentiate(logits, targets[block], lse[block], gradient[block])
            del logits  # Before the next block's take their room.
        return gradient

    def _differentiate(self, logits: Tensor, targets: Tensor, lse: Tensor, out: Tensor) -> None:
        logit_gradient(logits, targets - self.first_column, lse, out, self.scale, self.real_columns)


class _HeadLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        shard: _Shard,
        differentiable: bool,
    ) -> tuple[Tensor, Tensor]:
        results, kept = [], None
        for span in shard.blocks(len(hidden), LOGIT_GRADIENTS_AT_ONCE):
            inputs, ids = hidden[span], targets[span]
            if differentiable and span.stop == len(hidden):
                kept = empty_logit_gradient(len(inputs), len(weight), hidden.device)
            for block in shard.blocks(len(inputs), LOGITS_AT_ONCE):
                gradient = None if kept is None else kept[block]
                results.append(shard.logprobs(inputs[block], ids[block], gradient))
        result = LogProbs(*map(torch.cat, zip(*results, strict=True)))

        ctx.shard, ctx.kept = shard, [kept]
        ctx.save_for_backward(hidden, targets, result.lse)
        ctx.mark_non_differentiable(result.entropy)
        return result.chosen, result.entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, targets, lse), shard = ctx.saved_tensors, ctx.shard
        weight, hidden_grad = shard.weight, torch.empty_like(hidden)

        def backpropagate(span: slice, main_grad: Tensor | None) -> None:
            if ctx.kept:
                gradient = ctx.kept.pop()
            else:
                gradient = shard.recompute_gradient(hidden[span], targets[span], lse[span])
            # Each token's factor goes on the narrow side of the two products.
            factors = grad[span, None].to(torch.promote_types(gradient.dtype, grad.dtype))
            narrow = linear_input_gradient(gradient, weight, gradient.dtype)
            torch.mul(narrow, factors, out=hidden_grad[span])
            if main_grad is not None:
                torch.mul(hidden[span], factors, out=narrow)
                add_linear_weight_gradient(main_grad, gradient, narrow)

        def sweep(main_grad: Tensor | None) -> None:
            for span in reversed(shard.blocks(len(hidden), LOGIT_GRADIENTS_AT_ONCE)):
                backpropagate(span, main_grad)

        if not weight.requires_grad:
            sweep(None)
        return hidden_grad, accumulate(weight, sweep), None, None, None
