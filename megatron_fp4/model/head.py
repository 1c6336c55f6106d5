"""Compute log-probs from the LM head in blocks of tokens, with a TP-sharded vocabulary.

The gradient of a log-prob with respect to its logits is already known in the forward, and in BF16
it takes half the memory of the FP32 logits. So the forward saves that gradient for as many tokens
as `LOGIT_GRADIENTS_AT_ONCE` allows. The backward recomputes the logits of the other tokens.

The same holds for the KL divergence from a teacher, whose logits are computed block by block beside
the student's and then dropped.
"""

from collections.abc import Iterator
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
from megatron_fp4_kernels.runtime.sizes import LOGIT_GRADIENTS_AT_ONCE, LOGITS_AT_ONCE, round_up
from megatron_fp4_kernels.vocabulary.divergence import (
    Divergences,
    LogitPair,
    chunk_moments,
    divergence_gradient,
    fold_moments,
)
from megatron_fp4_kernels.vocabulary.logprobs import (
    CHUNK,
    LogProbs,
    chunk_statistics,
    empty_logit_gradient,
    fold_chunks,
    logit_gradient,
)


class Objective(NamedTuple):
    """Which divergence from a teacher the head computes, and which outputs a loss differentiates.

    reverse_weight: the share of KL(student ‖ teacher). The rest is KL(teacher ‖ student).
    """

    reverse_weight: float = 1.0
    trains_logprobs: bool = True
    trains_kl: bool = False


class Teacher(NamedTuple):
    """Another model's side of the head, for the same tokens.

    hidden: [rows, teacher's H] BF16, its final hidden states.
    weight: [padded vocabulary / TP, teacher's H] BF16, padded and sharded as the student's head is.
    vocab_size: the tokens that both models have. The KL is between the softmaxes over those.
    """

    hidden: Tensor
    weight: Tensor
    scale: float
    vocab_size: int
    objective: Objective


class HeadOutput(NamedTuple):
    """The head's results, [rows] FP32 each. The last two need a teacher."""

    logprobs: Tensor
    entropies: Tensor
    kl: Tensor | None = None
    teacher_logprobs: Tensor | None = None


def padded_vocabulary(vocab_size: int, tp: int) -> int:
    """Pad the vocabulary so that each TP rank holds whole chunks of the log-sum-exp."""
    return round_up(vocab_size, CHUNK * tp)


def head_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scale: float,
    vocab_size: int,
    group: dist.ProcessGroup,
    teacher: Teacher | None = None,
) -> HeadOutput:
    """Return the log-probs of `targets`, the entropies, and the divergences from a `teacher`.

    hidden: [rows, H] BF16. Its gradient is a partial sum, over this rank's part of the vocabulary.
    weight: [padded vocabulary / TP, H] BF16, this rank's shard of the head.
    targets: [rows] int64.
    scale: multiplies the logits, and includes the inverse temperature.
    """
    shard = _HeadShard(weight, scale, vocab_size, group, teacher)
    differentiable = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return HeadOutput(*_Head.apply(hidden, weight, targets, shard, differentiable))


class _HeadShard(NamedTuple):
    """This TP rank's shard of the head. Its rows are columns of the logits."""

    weight: Tensor
    scale: float
    vocab_size: int
    group: dist.ProcessGroup
    teacher: Teacher | None

    @property
    def objective(self) -> Objective:
        return self.teacher.objective if self.teacher else Objective()

    @property
    def first_column(self) -> int:
        return self.group.rank() * len(self.weight)

    def real_columns(self, vocab_size: int) -> int:
        """Return the number of this rank's logits that are not vocabulary padding."""
        return min(max(vocab_size - self.first_column, 0), len(self.weight))

    def blocks(self, rows: int, at_once: dict[str, int]) -> list[slice]:
        """Split `rows` tokens into blocks of about `at_once[device type]` logits or fewer.

        The short block comes first, since the forward saves the last block's gradient.
        """
        block_rows = max(at_once[self.weight.device.type] // len(self.weight), 1)
        if block_rows > 128:
            block_rows -= block_rows % 128  # Whole GEMM tiles.
        # A few leftover rows join the first block. On their own they would compile another GEMM.
        starts = range(rows - block_rows, block_rows // 8, -block_rows)[::-1]
        return [slice(*edges) for edges in pairwise([0, *starts, rows])]

    def logit_blocks(
        self, rows: slice, gradients: list[Tensor]
    ) -> Iterator[tuple[slice, list[Tensor]]]:
        """Yield each block of `rows` whose logits fit at once, with its part of the `gradients`."""
        for block in self.blocks(rows.stop - rows.start, LOGITS_AT_ONCE):
            in_all_rows = slice(rows.start + block.start, rows.start + block.stop)
            yield in_all_rows, [gradient[block] for gradient in gradients]

    def empty_gradients(self, rows: slice) -> list[Tensor]:
        """Allocate a logit gradient for each differentiated output: the log-prob, then the KL."""
        count = self.objective.trains_logprobs + self.objective.trains_kl
        shape = rows.stop - rows.start, len(self.weight), self.weight.device
        return [empty_logit_gradient(*shape) for _ in range(count)]

    def forward(
        self, hidden: Tensor, targets: Tensor, rows: slice, gradients: list[Tensor]
    ) -> list[Tensor]:
        """Reduce the logits of the block `rows`, and fill any `gradients`. All TP ranks call this.

        Returns the fields of `LogProbs`. With a teacher, its log-probs and the fields of
        `Divergences` follow. Each is [rows] FP32.
        """
        logits, targets = linear_forward(hidden[rows], self.weight, torch.float32), targets[rows]
        statistics = chunk_statistics(logits, self.scale, self.real_columns(self.vocab_size))
        statistics = gather_columns(statistics, self.group)
        own = fold_chunks(statistics, self._at(targets, logits), self.scale, self.vocab_size)
        results, pair = list(own), None
        if self.teacher is not None:
            pair = self._with_teacher(logits, rows)
            moments = gather_columns(chunk_moments(pair), self.group)
            found = fold_moments(moments, self.teacher.vocab_size)
            chosen = self._at(targets, pair.teacher) * self.teacher.scale - found.teacher_lse
            results += [chosen, *found]
        if gradients:
            self._fill_gradients(logits, pair, targets, results, gradients)
        return results

    def recompute_gradients(
        self, hidden: Tensor, targets: Tensor, results: list[Tensor], rows: slice
    ) -> list[Tensor]:
        """Return the logit gradients of `rows`, from the `results` of `forward` for all rows."""
        gradients = self.empty_gradients(rows)
        for block, outs in self.logit_blocks(rows, gradients):
            logits = linear_forward(hidden[block], self.weight, torch.float32)
            pair = self._with_teacher(logits, block) if self.objective.trains_kl else None
            self._fill_gradients(logits, pair, targets[block], [x[block] for x in results], outs)
            del logits, pair  # Free these before the next block's logits are allocated.
        return gradients

    def _fill_gradients(
        self,
        logits: Tensor,
        pair: LogitPair | None,
        targets: Tensor,
        results: list[Tensor],
        outs: list[Tensor],
    ) -> None:
        if self.objective.trains_logprobs:
            lse, columns = LogProbs(*results[:3]).lse, self.real_columns(self.vocab_size)
            logit_gradient(logits, targets - self.first_column, lse, outs[0], self.scale, columns)
        if pair is not None and self.objective.trains_kl:
            found = Divergences(*results[4:])
            divergence_gradient(pair, found, self.objective.reverse_weight, outs[-1])

    def _with_teacher(self, logits: Tensor, rows: slice) -> LogitPair:
        assert self.teacher is not None
        hidden, weight, scale, vocab_size, _ = self.teacher
        theirs = linear_forward(hidden[rows], weight, torch.float32)
        return LogitPair(logits, theirs, self.scale, scale, self.real_columns(vocab_size))

    def _at(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Return each row's logit of its target, from whichever rank has it."""
        width = len(self.weight)
        candidates = gather_columns(logits.gather(1, targets[:, None] % width), self.group)
        return candidates.gather(1, targets[:, None] // width)[:, 0]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        shard: _HeadShard,
        differentiable: bool,
    ) -> tuple[Tensor, ...]:
        by_block, ctx.kept = [], []
        for rows in shard.blocks(len(hidden), LOGIT_GRADIENTS_AT_ONCE):
            if differentiable and rows.stop == len(hidden):
                ctx.kept = shard.empty_gradients(rows)
            for block, gradients in shard.logit_blocks(rows, ctx.kept):
                by_block.append(shard.forward(hidden, targets, block, gradients))
        results = list(map(torch.cat, zip(*by_block, strict=True)))
        own = LogProbs(*results[:3])
        outputs = [own.chosen, own.entropy]
        if shard.teacher is not None:
            found, share = Divergences(*results[4:]), shard.objective.reverse_weight
            outputs += [(1 - share) * found.forward + share * found.reverse, results[3]]

        ctx.shard = shard
        ctx.save_for_backward(hidden, targets, *results)
        is_trained = (shard.objective.trains_logprobs, False, shard.objective.trains_kl, False)
        ctx.trained = [index for index in range(len(outputs)) if is_trained[index]]
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in ctx.trained))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, targets, *results), shard = ctx.saved_tensors, ctx.shard
        weight, hidden_grad = shard.weight, torch.empty_like(hidden)

        def backpropagate(rows: slice, main_grad: Tensor | None) -> None:
            gradients, ctx.kept = ctx.kept, []
            gradients = gradients or shard.recompute_gradients(hidden, targets, results, rows)
            gradient, factors = _combine(gradients, [output_grads[i][rows] for i in ctx.trained])
            hidden_side = linear_input_gradient(gradient, weight, gradient.dtype)
            torch.mul(hidden_side, factors, out=hidden_grad[rows])
            if main_grad is not None:
                torch.mul(hidden[rows], factors, out=hidden_side)
                add_linear_weight_gradient(main_grad, gradient, hidden_side)

        def backpropagate_all(main_grad: Tensor | None) -> None:
            for rows in reversed(shard.blocks(len(hidden), LOGIT_GRADIENTS_AT_ONCE)):
                backpropagate(rows, main_grad)

        if not weight.requires_grad:
            backpropagate_all(None)
        return hidden_grad, accumulate(weight, backpropagate_all), None, None, None


def _combine(gradients: list[Tensor], upstream: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return one logit gradient [rows, columns], and the factor [rows, 1] that its rows still need.

    A single output's upstream gradient is left to be applied to [rows, H] tensors, which is less
    work. Two outputs' gradients have to be weighted and added here.
    """
    first, *others = gradients
    factors = [x[:, None].to(torch.promote_types(first.dtype, x.dtype)) for x in upstream]
    if not others:
        return first, factors[0]
    return first.mul_(factors[0]).addcmul_(others[0], factors[1]), torch.ones_like(factors[0])
