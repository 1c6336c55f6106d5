"""Gumbel-max sampling, with noise that depends only on a row's seed, position and token id."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.sizes import cdiv
from .splitmix import mix, mix_on_host

_TILE = 4096


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    scale: float,
    vocabulary: int,
    token_ids: Tensor | None = None,
) -> Tensor:
    """Sample a token for each row from `softmax(scale * logits[:, :vocabulary])`.

    logits: [rows, V] FP32.
    seeds, positions: [rows] int64.
    token_ids: [vocabulary] int64, each column's token, if `logits` has only some tokens. A column
        gets the noise of its token.

    Returns [rows] int64. The token is the argmax of logit plus Gumbel noise, so no reduction order
    can change it.
    """
    if uses_reference(logits):
        keys = mix_on_host(seeds.cpu().numpy(), positions.cpu().numpy())
        ids = np.arange(vocabulary) if token_ids is None else token_ids.cpu().numpy()
        bits = mix_on_host(keys[:, None], ids) >> np.uint64(32)
        noise = torch.from_numpy(np.log(-np.log1p(-(bits + 0.5) / 2**32))).to(logits.device)
        columns = (logits[:, :vocabulary].double() * scale - noise).argmax(1)
        return columns if token_ids is None else token_ids[columns]
    parts = cdiv(vocabulary, _TILE)
    best = logits.new_empty(len(logits), parts, dtype=torch.int64)
    _sample[(len(logits), parts)](
        logits, seeds, positions, token_ids, best, scale, vocabulary, logits.shape[1], _TILE,
        num_warps=8,
    )  # fmt: skip
    return best.amin(1) & 0xFFFFFFFF


def truncate(logits: Tensor, scale: float, vocabulary: int, top_k: int, top_p: float) -> Tensor:
    """Set `logits` [rows, V] FP32 outside the top-k, and then the top-p, to -inf.

    A `top_k` of 0 keeps all. Logits that tie with the last one kept are kept too.
    """
    ranked = logits[:, :vocabulary].topk(min(top_k or vocabulary, vocabulary)).values
    # The cumulative sum is in fixed point, so its order cannot change it.
    cumulative = (((ranked - ranked[:, :1]).double() * scale).exp() * 2.0**40).long().cumsum(1)
    last = (cumulative < cumulative[:, -1:].double() * top_p).sum(1, keepdim=True)
    return logits.masked_fill(logits < ranked.gather(1, last), -torch.inf)


@triton.jit
def _sample(
    logits: tl.tensor, seeds: tl.tensor, positions: tl.tensor, token_ids: tl.tensor,
    best: tl.tensor, scale: tl.float32, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    key = mix(tl.load(seeds + row), tl.load(positions + row))
    token = column
    if token_ids is not None:
        token = tl.load(token_ids + column, column < VOCABULARY, 0).to(tl.int32)
    uniform = ((mix(key, token) >> 32).to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32
    # A rare token wins when `uniform` is tiny, where 1 - uniform would lose its precision. So
    # -log(1 - uniform) is computed from its series there.
    series = uniform * (1 + uniform * (0.5 + uniform * 0.33333334))
    exponential = tl.where(uniform < 2.0**-6, series, -tl.log(1 - uniform))
    logit = tl.load(logits + row * WIDTH + column, column < WIDTH, 0.0)
    bits = (logit * scale - tl.log(exponential)).to(tl.int32, bitcast=True)
    # With the inverted score in the high bits and the id in the low bits, one integer minimum
    # finds the best token, and the lowest id wins a tie.
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    packed = (~ordered).to(tl.int64) << 32 | token.to(tl.int64)
    winner = tl.min(tl.where(column < VOCABULARY, packed, 0x7FFFFFFFFFFFFFFF))
    tl.store(best + row * tl.num_programs(1) + tl.program_id(1), winner)
