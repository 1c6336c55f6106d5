"""The KL divergences between a student's and a teacher's softmax, over a sharded vocabulary.

As for the log-probs, `chunk_moments` reduces within each chunk of the vocabulary, ranks gather
those moments, and `fold_moments` reduces over the chunks. Both orders are fixed, so the result's
bits do not depend on the tensor-parallel size.

With p and q the softmaxes of the student's scaled logits x and the teacher's y:

    forward KL = KL(q ‖ p) = Σ q (y - x) - (lse(y) - lse(x)), with gradient p - q by x
    reverse KL = KL(p ‖ q) = Σ p (x - y) - (lse(x) - lse(y)), with gradient p (log p/q - reverse KL)
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import VOCABULARY_CHUNK as CHUNK
from ..runtime.sizes import cdiv, next_power_of_2

_CHUNKS_PER_PROGRAM = 8
_GRADIENT_TILE = 2048


class LogitPair(NamedTuple):
    """This rank's columns of both models' logits, [tokens, chunks * CHUNK] FP32 each.

    Each model's logits are multiplied by its scale. Columns from `valid_columns` on are padding.
    """

    student: Tensor
    teacher: Tensor
    student_scale: float
    teacher_scale: float
    valid_columns: int


class Divergences(NamedTuple):
    """Both KLs and both log-sum-exps, each [tokens] FP32."""

    forward: Tensor
    reverse: Tensor
    student_lse: Tensor
    teacher_lse: Tensor


def chunk_moments(logits: LogitPair) -> Tensor:
    """Return each chunk's maximum m of x, sum of exp(x - m), and sum of exp(x - m) (x - y).

    The result is [tokens, chunks, 2, 3]: those three for the student, and then for the teacher with
    x and y swapped. It is FP32, or float64 on the reference path.
    """
    tokens, chunks = len(logits.student), logits.student.shape[1] // CHUNK
    if uses_reference(logits.student):
        x, y = _scaled(logits)
        gap = (x - y).unflatten(1, (chunks, CHUNK))
        sides = []
        for scaled, sign in ((x, 1), (y, -1)):
            scaled[:, logits.valid_columns :] = -torch.inf
            scaled = scaled.unflatten(1, (chunks, CHUNK))
            chunk_max = scaled.amax(-1)
            exps = scaled.sub_(chunk_max[..., None]).exp_()
            sides.append(torch.stack((chunk_max, exps.sum(-1), sign * (exps * gap).sum(-1)), -1))
        return torch.stack(sides, 2)
    out = logits.student.new_empty(tokens, chunks, 2, 3)
    _chunk_moments[(tokens, cdiv(chunks, _CHUNKS_PER_PROGRAM))](
        *logits, out, chunks, CHUNK, _CHUNKS_PER_PROGRAM, enable_fp_fusion=False
    )
    return out


def fold_moments(moments: Tensor, vocabulary: int) -> Divergences:
    """Reduce `moments` [tokens, chunks, 2, 3], from `chunk_moments`, for the whole vocabulary."""
    chunks = cdiv(vocabulary, CHUNK)
    if uses_reference(moments):
        # Each is [tokens, 2, chunks].
        chunk_max, chunk_sum, gaps = moments[:, :chunks].permute(3, 0, 2, 1).contiguous()
        row_max = chunk_max.amax(-1)
        weights = (chunk_max - row_max[..., None]).exp()
        row_sum = (chunk_sum * weights).sum(-1)
        lse = row_max + row_sum.log()
        reverse, forward = ((gaps * weights).sum(-1) / row_sum - (lse - lse.flip(1))).unbind(1)
        return Divergences(*(x.float() for x in (forward, reverse, *lse.unbind(1))))
    out = Divergences(*(moments.new_empty(len(moments)) for _ in range(4)))
    _fold_moments[(len(moments),)](
        moments.contiguous(), *out, moments.shape[1], chunks, next_power_of_2(chunks),
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


def divergence_gradient(
    logits: LogitPair, divergences: Divergences, reverse_weight: float, out: Tensor
) -> Tensor:
    """Write the gradient of each token's divergence by `logits.student` to `out`.

    The divergence is `reverse_weight` times the reverse KL, plus the rest times the forward KL.
    `out` comes from `empty_logit_gradient`.
    """
    _, reverse, student_lse, teacher_lse = divergences
    if uses_reference(logits.student):
        x, y = _scaled(logits)
        log_p, log_q = x.sub_(student_lse[:, None]), y.sub_(teacher_lse[:, None])
        log_ratio = (log_p - log_q).sub_(reverse[:, None])
        p, q = log_p.exp_(), log_q.exp_()
        torch.lerp(q.neg_().add_(p), log_ratio.mul_(p), reverse_weight, out=out)
        out[:, logits.valid_columns :] = 0
        return out.mul_(logits.student_scale)
    tokens, width = out.shape
    _divergence_gradient[(tokens, cdiv(width, _GRADIENT_TILE))](
        *logits, reverse, student_lse, teacher_lse, reverse_weight, out, width, _GRADIENT_TILE,
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


def _scaled(logits: LogitPair) -> tuple[Tensor, Tensor]:
    x, y = logits.student.double(), logits.teacher.double()
    return x.mul_(logits.student_scale), y.mul_(logits.teacher_scale)


@triton.jit
def _store_moments(
    x: tl.tensor, gap: tl.tensor, is_valid: tl.tensor, target: tl.tensor, exists: tl.tensor
) -> None:
    x = tl.where(is_valid, x, -float("inf"))
    chunk_max = tl.max(x, 1)
    exps = tl.exp(x - chunk_max[:, None])
    tl.store(target, chunk_max, exists)
    tl.store(target + 1, tl.sum(exps, 1), exists)
    tl.store(target + 2, tl.sum(exps * gap, 1), exists)


@quick_launch
@triton.jit(do_not_specialize=["valid_columns"])
def _chunk_moments(
    student: tl.tensor, teacher: tl.tensor, student_scale: tl.float32, teacher_scale: tl.float32,
    valid_columns: tl.int32, out: tl.tensor,
    CHUNKS: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Reduction order: a fixed tree within each chunk."""
    token, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    column, exists = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :], chunk < CHUNKS
    offsets = token * (CHUNKS * CHUNK) + column
    x = tl.load(student + offsets, exists[:, None], 0.0) * student_scale
    y = tl.load(teacher + offsets, exists[:, None], 0.0) * teacher_scale
    target = out + (token * CHUNKS + chunk) * 6
    _store_moments(x, x - y, column < valid_columns, target, exists)
    _store_moments(y, y - x, column < valid_columns, target + 3, exists)


@triton.jit
def _fold_one_model(source: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the row's maximum, the log of its shifted sum, and the mean gap under its softmax."""
    chunk_max = tl.load(source, exists, -1e30)
    row_max = tl.max(chunk_max)
    weights = tl.exp(chunk_max - row_max)
    row_sum = tl.sum(tl.load(source + 1, exists, 0.0) * weights)
    return row_max, tl.log(row_sum), tl.sum(tl.load(source + 2, exists, 0.0) * weights) / row_sum


@quick_launch
@triton.jit(do_not_specialize=["stride"])
def _fold_moments(
    moments: tl.tensor, forward: tl.tensor, reverse: tl.tensor,
    student_lse: tl.tensor, teacher_lse: tl.tensor,
    stride: tl.int32, CHUNKS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Reduction order: a tree that the vocabulary's size fixes."""
    token, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    source = moments + (token * stride + chunk) * 6
    x_max, x_log_sum, x_gap = _fold_one_model(source, chunk < CHUNKS)
    y_max, y_log_sum, y_gap = _fold_one_model(source + 3, chunk < CHUNKS)
    lse_gap = (x_max - y_max) + (x_log_sum - y_log_sum)
    tl.store(forward + token, y_gap + lse_gap)
    tl.store(reverse + token, x_gap - lse_gap)
    tl.store(student_lse + token, x_max + x_log_sum)
    tl.store(teacher_lse + token, y_max + y_log_sum)


@quick_launch
@triton.jit(
    do_not_specialize=["valid_columns"],
    do_not_specialize_on_alignment=["reverse", "student_lse", "teacher_lse"],
)
def _divergence_gradient(
    student: tl.tensor, teacher: tl.tensor, student_scale: tl.float32, teacher_scale: tl.float32,
    valid_columns: tl.int32, reverse: tl.tensor, student_lse: tl.tensor, teacher_lse: tl.tensor,
    reverse_weight: tl.float32, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets, exists = token * WIDTH + column, column < WIDTH
    log_p = tl.load(student + offsets, exists, 0.0) * student_scale - tl.load(student_lse + token)
    log_q = tl.load(teacher + offsets, exists, 0.0) * teacher_scale - tl.load(teacher_lse + token)
    p = tl.exp(log_p)
    of_reverse = p * (log_p - log_q - tl.load(reverse + token))
    result = (1 - reverse_weight) * (p - tl.exp(log_q)) + reverse_weight * of_reverse
    tl.store(out + offsets, tl.where(column < valid_columns, result * student_scale, 0.0), exists)
