"""A vocabulary-parallel log-softmax whose bits do not depend on the tensor-parallel size.

The vocabulary is divided into chunks at fixed positions. `chunk_statistics` reduces within each
chunk, in a fixed tree. Ranks gather those statistics, and `fold_chunks` reduces over the chunks, in
a tree that the vocabulary's size fixes. Logits are first multiplied by `scale`, which includes the
inverse temperature.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import KernelPath, kernel_path, uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import VOCABULARY_CHUNK as CHUNK
from ..runtime.sizes import cdiv, next_power_of_2

_CHUNKS_PER_PROGRAM = 16


class LogProbs(NamedTuple):
    """The chosen token's log-prob, the log-sum-exp and the entropy, each [tokens] FP32."""

    chosen: Tensor
    lse: Tensor
    entropy: Tensor


def token_logprobs(logits: Tensor, tokens: Tensor, scale: float, vocabulary: int) -> Tensor:
    """Return the log-probs [tokens] FP32 of `tokens` [tokens] int64, from unsharded `logits`.

    logits: [tokens, chunks * CHUNK] FP32, whose columns from `vocabulary` on are padding.
    """
    chosen = logits.gather(1, tokens[:, None])[:, 0]
    return fold_chunks(
        chunk_statistics(logits, scale, vocabulary), chosen, scale, vocabulary
    ).chosen


def chunk_statistics(logits: Tensor, scale: float, valid_columns: int) -> Tensor:
    """Return each chunk's maximum m, sum of exp(x - m), and sum of (x - m) exp(x - m).

    logits: [tokens, chunks * CHUNK] FP32, whose columns from `valid_columns` on are padding.

    The result is [tokens, chunks, 3], in FP32, or float64 on the reference path.
    """
    tokens, chunks = len(logits), logits.shape[1] // CHUNK
    if uses_reference(logits):
        x = _scaled(logits, scale, valid_columns).unflatten(1, (chunks, CHUNK))
        row_max = x.amax(-1, keepdim=True)
        shifted = (x - row_max).clamp(min=-1e30)
        exps = shifted.exp()
        return torch.stack((row_max[..., 0], exps.sum(-1), (exps * shifted).sum(-1)), -1)
    out = logits.new_empty(tokens, chunks, 3)
    _chunk_statistics[(tokens, cdiv(chunks, _CHUNKS_PER_PROGRAM))](
        logits, out, scale, valid_columns, chunks, CHUNK, _CHUNKS_PER_PROGRAM,
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


def fold_chunks(statistics: Tensor, chosen: Tensor, scale: float, vocabulary: int) -> LogProbs:
    """Reduce the chunks' statistics to log-probs.

    statistics: [tokens, chunks, 3], from `chunk_statistics`, for the whole vocabulary.
    chosen: [tokens] FP32, the unscaled logit of each chosen token.
    """
    chunks = cdiv(vocabulary, CHUNK)
    if uses_reference(statistics):
        chunk_max, chunk_sum, moments = (
            part.contiguous() for part in statistics[:, :chunks].unbind(-1)
        )
        row_max = chunk_max.amax(1)
        shift = chunk_max - row_max[:, None]
        # Round the sum to FP32 here. Near 1, the logarithm would magnify its last float64 bit.
        row_sum = (chunk_sum * shift.exp()).sum(1).float().double()
        moment = ((moments + chunk_sum * shift) * shift.exp()).sum(1)
        log_sum = row_sum.log()
        results = (
            chosen.double() * scale - row_max - log_sum,
            row_max + log_sum,
            log_sum - moment / row_sum,
        )
        return LogProbs(*(result.float() for result in results))
    out = LogProbs(*(torch.empty_like(chosen) for _ in range(3)))
    _fold_chunks[(len(chosen),)](
        statistics.contiguous(), chosen.contiguous(), *out, scale, statistics.shape[1],
        chunks, next_power_of_2(chunks), num_warps=1, enable_fp_fusion=False,
    )  # fmt: skip
    return out


def empty_logit_gradient(tokens: int, columns: int, device: torch.device) -> Tensor:
    """Allocate the `out` of `logit_gradient`: BF16, or float64 on the reference path."""
    dtype = torch.float64 if kernel_path(device) is KernelPath.REFERENCE else torch.bfloat16
    return torch.empty(tokens, columns, dtype=dtype, device=device)


def logit_gradient(
    logits: Tensor, columns: Tensor, lse: Tensor, out: Tensor, scale: float, valid_columns: int
) -> Tensor:
    """Write the gradient of each chosen token's log-prob by its row of `logits` to `out`.

    logits: [tokens, width] FP32, this rank's shard. `out` has the same shape.
    columns: [tokens] integers, the chosen token's column. One outside the shard is another rank's.
    lse: [tokens] FP32, the log-sum-exp over the whole vocabulary.
    """
    if uses_reference(logits):
        probabilities = (_scaled(logits, scale, valid_columns) - lse[:, None]).exp()
        is_chosen = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
        return torch.mul(is_chosen.double() - probabilities, scale, out=out)
    _logit_gradient[(len(logits), cdiv(logits.shape[1], 4096))](
        logits, columns, lse, out, scale, valid_columns, logits.shape[1], 4096
    )
    return out


def _scaled(logits: Tensor, scale: float, valid_columns: int) -> Tensor:
    x = logits.double() * scale
    x[:, valid_columns:] = -torch.inf
    return x


@quick_launch
@triton.jit(do_not_specialize=["valid_columns"])
def _chunk_statistics(
    logits: tl.tensor, out: tl.tensor, scale: tl.float32, valid_columns: tl.int32,
    CHUNKS: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    column = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = tl.load(logits + token * (CHUNKS * CHUNK) + column, (chunk < CHUNKS)[:, None], 0.0)
    x = tl.where(column < valid_columns, x * scale, -float("inf"))
    row_max = tl.max(x, 1)
    shifted = x - row_max[:, None]
    exps = tl.exp(shifted)
    target = out + (token * CHUNKS + chunk) * 3
    tl.store(target, row_max, chunk < CHUNKS)
    tl.store(target + 1, tl.sum(exps, 1), chunk < CHUNKS)
    tl.store(target + 2, tl.sum(exps * tl.maximum(shifted, -1e30), 1), chunk < CHUNKS)


@quick_launch
@triton.jit(do_not_specialize=["stride"])
def _fold_chunks(
    statistics: tl.tensor, chosen: tl.tensor,
    logprobs: tl.tensor, lse: tl.tensor, entropies: tl.tensor,
    scale: tl.float32, stride: tl.int32, CHUNKS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    token, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    source = statistics + (token * stride + chunk) * 3
    chunk_max = tl.load(source, chunk < CHUNKS, -1e30)
    chunk_sum = tl.load(source + 1, chunk < CHUNKS, 0.0)
    moments = tl.load(source + 2, chunk < CHUNKS, 0.0)
    row_max = tl.max(chunk_max)
    weights = tl.exp(chunk_max - row_max)
    row_sum = tl.sum(chunk_sum * weights)
    log_sum = tl.log(row_sum)
    tl.store(logprobs + token, tl.load(chosen + token) * scale - row_max - log_sum)
    tl.store(lse + token, row_max + log_sum)
    moment = tl.sum((moments + chunk_sum * (chunk_max - row_max)) * weights)
    tl.store(entropies + token, log_sum - moment / row_sum)


@quick_launch
@triton.jit(do_not_specialize=["valid_columns"], do_not_specialize_on_alignment=["columns", "lse"])
def _logit_gradient(
    logits: tl.tensor, columns: tl.tensor, lse: tl.tensor, out: tl.tensor,
    scale: tl.float32, valid_columns: tl.int32, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(logits + token * WIDTH + column, column < WIDTH, 0.0) * scale
    probability = tl.where(column < valid_columns, tl.exp(x - tl.load(lse + token)), 0.0)
    result = tl.where(column == tl.load(columns + token), 1.0, 0.0) - probability
    tl.store(out + token * WIDTH + column, result * scale, column < WIDTH)
