"""Choose between a learned drafter's guesses and the n-grams', and score both after the step.

Each function is one launch, since a decode step pays about 2 µs for every PyTorch operator.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.sizes import cdiv

# `Scores.lead` is multiplied by this at each step, so about a sequence's last ten steps count.
_LEAD_DECAY = tl.constexpr(0.9)
_TILE = 128


class Guesses(NamedTuple):
    """Both drafters' guesses in a step. Each is [rows, count] int64, contiguous, -1 for none."""

    learned: Tensor
    ngrams: Tensor


class Scores(NamedTuple):
    """The accuracy of both drafters, by a sequence's state slot. The last slot is a dummy.

    lead: [slots] FP32, how much more often the n-grams' first guess has lately been right.
    hits: [slots, 2] int64, the steps in which each drafter's first guess was right.
    """

    lead: Tensor
    hits: Tensor


class Accepted(NamedTuple):
    """Where a step has left each row. All are [rows]. A row that kept no token is idle.

    slots: int64, its state slot, or the last one if it is idle.
    last_rows: int64, the index of the step's input whose sample is the row's latest token.
    kv_lengths: int32, its keys up to that input, or 0 if it is idle.
    """

    slots: Tensor
    last_rows: Tensor
    kv_lengths: Tensor


def choose_drafts(guesses: Guesses, lead: Tensor, slots: Tensor) -> Tensor:
    """Return each row's n-gram guesses if it has some and they lead, and else the learned ones.

    slots: [rows] int64, each row's index in `lead`.
    """
    if uses_reference(lead):
        prefers_ngrams = (lead[slots] > 0) & (guesses.ngrams[:, 0] >= 0)
        return torch.where(prefers_ngrams[:, None], guesses.ngrams, guesses.learned)
    drafts = torch.empty_like(guesses.learned)
    _choose_drafts[(cdiv(drafts.numel(), _TILE),)](
        guesses, lead, slots, drafts, drafts.numel(), drafts.shape[1], _TILE
    )
    return drafts


def score_guesses(
    guesses: Guesses,
    scores: Scores,
    state_slots: Tensor,
    sampled: Tensor,
    kv_lengths: Tensor,
    positions: Tensor,
) -> Accepted:
    """Add a finished step to the `scores` of the rows that are not idle.

    state_slots: [rows] int32.
    sampled: [rows, tokens_per_row] int64, as `finish_step` took it.
    kv_lengths: [rows] int32, from `start_step`.
    positions: [rows] int64, `DecodeState.positions` after `finish_step`.
    """
    (rows, tokens_per_row), idle_slot = sampled.shape, len(scores.lead) - 1
    if not uses_reference(sampled):
        out = Accepted(*map(torch.empty_like, (positions, positions, kv_lengths)))
        _score_guesses[(cdiv(rows, _TILE),)](
            guesses, scores, state_slots, sampled, kv_lengths, positions, out, rows,
            guesses.learned.shape[1], tokens_per_row, idle_slot, _TILE,
        )  # fmt: skip
        return out
    accepted = (positions - kv_lengths + tokens_per_row) * (kv_lengths > 0)
    is_live = accepted > 0
    slots = torch.where(is_live, state_slots.long(), idle_slot)
    firsts = torch.stack([source[:, 0] for source in guesses], 1)
    hits = ((firsts == sampled[:, :1]) & is_live[:, None]).long()
    gain = (hits[:, 1] - hits[:, 0]) * (firsts[:, 1] >= 0)
    scores.hits.index_add_(0, slots, hits)
    scores.lead[slots] = gain + scores.lead[slots] * _LEAD_DECAY.value
    first_rows = torch.arange(rows, device=sampled.device) * tokens_per_row
    return Accepted(slots, first_rows + (accepted - 1).clamp(min=0), (positions * is_live).int())


@triton.jit(do_not_specialize=["size", "count"])
def _choose_drafts(
    guesses: tl.tuple, lead: tl.tensor, slots: tl.tensor, drafts: tl.tensor, size: tl.int32,
    count: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row, valid = index // count, index < size
    ngrams_lead = tl.load(lead + tl.load(slots + row, valid, 0)) > 0
    prefers_ngrams = ngrams_lead & (tl.load(guesses.ngrams + row * count, valid, -1) >= 0)
    ngram, learned = tl.load(guesses.ngrams + index, valid), tl.load(guesses.learned + index, valid)
    tl.store(drafts + index, tl.where(prefers_ngrams, ngram, learned), valid)


@triton.jit(do_not_specialize=["rows", "count", "tokens_per_row", "idle_slot"])
def _score_guesses(
    guesses: tl.tuple, scores: tl.tuple, state_slots: tl.tensor, sampled: tl.tensor,
    kv_lengths: tl.tensor, positions: tl.tensor, out: tl.tuple, rows: tl.int32, count: tl.int32,
    tokens_per_row: tl.int32, idle_slot: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    valid = row < rows
    position, kv_length = tl.load(positions + row, valid, 0), tl.load(kv_lengths + row, valid, 0)
    accepted = tl.where(kv_length > 0, position - kv_length + tokens_per_row, 0)
    is_live = accepted > 0
    slot = tl.load(state_slots + row, is_live, idle_slot)
    tl.store(out.slots + row, slot, valid)
    tl.store(out.last_rows + row, row * tokens_per_row + tl.maximum(accepted - 1, 0), valid)
    tl.store(out.kv_lengths + row, tl.where(is_live, position, 0), valid)

    token = tl.load(sampled + row * tokens_per_row, is_live, 0)
    ngram = tl.load(guesses.ngrams + row * count, is_live, -1)
    learned_hit = (tl.load(guesses.learned + row * count, is_live, -1) == token).to(tl.int32)
    ngram_hit, hits = (ngram == token).to(tl.int32), scores.hits + 2 * slot
    tl.store(hits, tl.load(hits) + learned_hit, is_live)
    tl.store(hits + 1, tl.load(hits + 1) + ngram_hit, is_live)
    gain = tl.where(ngram >= 0, ngram_hit - learned_hit, 0)
    tl.store(scores.lead + slot, gain + tl.load(scores.lead + slot) * _LEAD_DECAY, is_live)
