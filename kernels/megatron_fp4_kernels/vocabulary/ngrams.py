"""A hash table from an n-gram to the token that last followed it, for speculative decoding.

An entry is an int64. From its top bits down it holds a timestamp, a 20-bit tag from the hash, and a
20-bit token. When two entries collide the larger one stays, so ranks that add the same texts hold
the same table.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from ..runtime.kernel_path import to_device, uses_reference
from ..runtime.sizes import cdiv
from .splitmix import mix, mix_on_host

# A draft token follows the longest match, of at least _MIN_MATCH and at most CONTEXT tokens.
CONTEXT = 4
_MIN_MATCH = tl.constexpr(2)
_BITS = tl.constexpr(20)
_MASK = tl.constexpr((1 << 20) - 1)
_TILE = 128

Integers = NDArray[np.int64]


def add_ngrams(
    table: Tensor, keys: Integers, texts: Integers, counts: Integers, stamp: int
) -> None:
    """Insert the n-grams that end in each row's new tokens.

    table: [a power of 2] int64.
    keys: [rows], which are hashed in, so that only rows with the same key share n-grams.
    texts: [rows, CONTEXT + width], each row's CONTEXT earlier tokens, or -1, and then its new ones.
    counts: [rows], the number of new tokens.
    stamp: a positive timestamp. A later one overwrites an earlier one.
    """
    if not uses_reference(table):
        rows = torch.from_numpy(np.column_stack((keys, counts, texts)))
        _add_ngrams[(len(rows), cdiv(max(int(counts.max()), 1), _TILE))](
            table, to_device(rows, table.device), len(table), rows.shape[1], stamp, CONTEXT, _TILE
        )
        return
    row, column = np.nonzero(np.arange(texts.shape[1] - CONTEXT) < counts[:, None])
    windows = texts[row[:, None], column[:, None] + np.arange(CONTEXT + 1)]
    buckets, tags = _locate(len(table), keys[row], windows[:, :-1])
    entries = (stamp << _BITS.value | tags) << _BITS.value | windows[:, -1] & _MASK.value
    pairs = to_device(torch.from_numpy(np.stack((buckets.ravel(), entries.ravel()))), table.device)
    table.scatter_reduce_(0, pairs[0], pairs[1], "amax")


def guess_tokens(table: Tensor, keys: Tensor, recent: Tensor, count: int) -> Tensor:
    """Return the next `count` draft tokens, [rows, count] int64, with -1 from the first miss on.

    keys: [rows] int64, as in `add_ngrams`.
    recent: [rows, CONTEXT] int64, each row's latest tokens.
    """
    if uses_reference(table):
        return _guess_reference(
            table.cpu().numpy(), keys.cpu().numpy(), recent.cpu().numpy(), count
        ).to(table.device)
    guesses = recent.new_empty(len(recent), count)
    _guess_tokens[(len(recent),)](
        table, keys, recent, guesses, len(table), count, CONTEXT, num_warps=1
    )
    return guesses


def _locate(size: int, keys: Integers, contexts: Integers) -> tuple[Integers, Integers]:
    """Return the bucket and tag of each context's suffixes, [lengths, rows], shortest first."""
    hashes = [keys.astype(np.uint64)]
    for tokens in contexts.T[::-1]:
        hashes.append(mix_on_host(hashes[-1], tokens))
    bits = np.stack(hashes[_MIN_MATCH.value :]).view(np.int64)
    return bits & size - 1, bits >> 64 - _BITS.value & _MASK.value


def _guess_reference(table: Integers, keys: Integers, recent: Integers, count: int) -> Tensor:
    for _ in range(count):
        guess = np.full(len(keys), -1)
        for bucket, tag in zip(*_locate(len(table), keys, recent[:, -CONTEXT:]), strict=True):
            entry = table[bucket]
            is_match = (entry > 0) & (entry >> _BITS.value & _MASK.value == tag)
            guess = np.where(is_match & (recent[:, -1] >= 0), entry & _MASK.value, guess)
        recent = np.column_stack((recent, guess))
    return torch.from_numpy(recent[:, CONTEXT:])


@triton.jit(do_not_specialize=["size", "width", "stamp"])
def _add_ngrams(
    table: tl.tensor, rows: tl.tensor, size: tl.int32, width: tl.int32, stamp: tl.int32,
    CONTEXT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Insert TILE of a row's new tokens. A row of `rows` is its key, its count and its text."""
    row = rows + tl.program_id(0).to(tl.int64) * width
    index = tl.program_id(1) * TILE + tl.arange(0, TILE)
    bits, is_new, tokens = tl.load(row), index < tl.load(row + 1), row + 2 + CONTEXT + index
    token = tl.load(tokens, is_new, 0) & _MASK
    for age in tl.static_range(1, CONTEXT + 1):
        bits = mix(bits, tl.load(tokens - age, is_new, 0)).to(tl.int64, bitcast=True)
        if age >= _MIN_MATCH:
            entry = (stamp.to(tl.int64) << _BITS | bits >> 64 - _BITS & _MASK) << _BITS | token
            tl.atomic_max(table + (bits & size - 1), entry, is_new, sem="relaxed")


@triton.jit(do_not_specialize=["size", "count"])
def _guess_tokens(
    table: tl.tensor, keys: tl.tensor, recent: tl.tensor, guesses: tl.tensor,
    size: tl.int32, count: tl.int32, CONTEXT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    key = tl.load(keys + row)
    # The latest token comes first.
    last = recent + (row + 1) * CONTEXT - 1
    context = tl.load(last), tl.load(last - 1), tl.load(last - 2), tl.load(last - 3)
    tl.static_assert(len(context) == CONTEXT)
    for index in range(count):
        bits, guess = key, tl.full((), -1, tl.int64)
        for age in tl.static_range(CONTEXT):
            bits = mix(bits, context[age]).to(tl.int64, bitcast=True)
            if age + 1 >= _MIN_MATCH:
                entry = tl.load(table + (bits & size - 1))
                is_match = (entry > 0) & (entry >> _BITS & _MASK == bits >> 64 - _BITS & _MASK)
                guess = tl.where(is_match & (context[0] >= 0), entry & _MASK, guess)
        tl.store(guesses + row * count + index, guess)
        context = guess, context[0], context[1], context[2]
