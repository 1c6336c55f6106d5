"""The bookkeeping before and after a decode step's forward, each in one kernel launch.

It runs on the device so that a multi-step decode needs no host sync. A row is one sequence. It is
live while it has written fewer tokens than its budget. Padding has a budget of 0, and a stop token
cuts the budget to what has been written. Rows that are not live attend to nothing and go to no
expert. Each row feeds its latest token to the forward, followed by its drafts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.sizes import next_power_of_2

# The kernels' width is at least this many tokens a row, so that few variants are compiled.
_MIN_WIDTH = 8


class DecodeState(NamedTuple):
    """The device-side state of a multi-step decode. Tensors are int64 unless stated otherwise.

    seeds: [rows], each sequence's sampling seed.
    positions: [rows], the position of its latest token.
    budgets: [rows], the most tokens that it may write.
    written: [rows], the tokens that it has written.
    recent: [rows, a power of 2], its latest tokens, oldest first.
    page_table: [rows, max pages] int32.
    tokens, logprobs: [rows, width], whose first `written` entries are valid. `logprobs` is FP32.
    draft_counts: [rows, 3], its live steps, those with a draft, and those whose first was right.
    """

    seeds: Tensor
    positions: Tensor
    budgets: Tensor
    written: Tensor
    recent: Tensor
    page_table: Tensor
    tokens: Tensor
    logprobs: Tensor
    draft_counts: Tensor


class StepInputs(NamedTuple):
    """The inputs of one decode step's forward.

    tokens, seeds, positions: [rows * tokens_per_row] int64.
    pages, slots: [rows * tokens_per_row] int64, where each token's key and value go in the cache.
    padding: [rows * tokens_per_row] bool, true for a missing draft and in rows that are not live.
    kv_lengths: [rows] int32, which is 0 in rows that are not live.
    """

    tokens: Tensor
    seeds: Tensor
    positions: Tensor
    pages: Tensor
    slots: Tensor
    padding: Tensor
    kv_lengths: Tensor


def start_step(
    state: DecodeState,
    drafts: Tensor,
    tokens_per_row: int,
    page_size: int,
    padding_page: int,
    max_positions: int,
) -> StepInputs:
    """Build the forward's inputs from `state`.

    drafts: [rows, at least tokens_per_row - 1] int64, with -1 for no draft.
    padding_page: the page to which rows that are not live write their keys and values.
    max_positions: the model's limit. Drafts past it take the last position.
    """
    rows = len(drafts)
    if not uses_reference(drafts):
        dtypes = [torch.int64] * 5 + [torch.bool]
        by_token = [drafts.new_empty(rows * tokens_per_row, dtype=dtype) for dtype in dtypes]
        out = StepInputs._make([*by_token, drafts.new_empty(rows, dtype=torch.int32)])
        _start_step[(rows,)](
            state, drafts, out, drafts.shape[1], tokens_per_row, state.page_table.shape[1],
            padding_page, max_positions, page_size, state.recent.shape[1], _width(tokens_per_row),
            num_warps=1,
        )  # fmt: skip
        return out
    is_live = (state.written < state.budgets)[:, None]
    positions = state.positions[:, None] * is_live + torch.arange(
        tokens_per_row, device=drafts.device
    )
    tokens = torch.cat((state.recent[:, -1:], drafts[:, : tokens_per_row - 1]), 1)
    pages = state.page_table.gather(1, positions // page_size).long()
    parts = (
        tokens.clamp(min=0),
        state.seeds[:, None].repeat(1, tokens_per_row),
        positions.clamp(max=max_positions - 1),
        torch.where(is_live, pages, padding_page),
        positions % page_size,
        ~is_live | (tokens < 0),
        ((positions[:, -1:] + 1) * is_live).int(),
    )
    return StepInputs(*(part.flatten() for part in parts))


def finish_step(
    state: DecodeState,
    drafts: Tensor,
    sampled: Tensor,
    logprobs: Tensor,
    is_stop: Tensor,
    discard: Tensor,
) -> None:
    """Verify the drafts, and append each live row's accepted tokens to `state`.

    drafts: as in `start_step`.
    sampled, logprobs: [rows, tokens_per_row], int64 and FP32, sampled after each input token.
    is_stop: [vocabulary] bool.
    discard: [1] int32. If it is not 0, the step is discarded and no row advances.

    A sampled token is accepted if every draft before it equals the token that was sampled in its
    place, none of those is a stop token, and the budget allows it.
    """
    rows, tokens_per_row = sampled.shape
    if not uses_reference(sampled):
        _finish_step[(rows,)](
            state, drafts, sampled, logprobs, is_stop, discard, drafts.shape[1], tokens_per_row,
            state.tokens.shape[1], state.recent.shape[1], _width(tokens_per_row), num_warps=1,
        )  # fmt: skip
        return
    is_live = (state.written < state.budgets) & (discard == 0)
    state.draft_counts[:, 0] += is_live
    if drafts.shape[1]:
        state.draft_counts[:, 1] += is_live & (drafts[:, 0] >= 0)
        state.draft_counts[:, 2] += is_live & (drafts[:, 0] == sampled[:, 0])
    continues = (sampled[:, :-1] == drafts[:, : tokens_per_row - 1]) & ~is_stop[sampled[:, :-1]]
    accepted = (1 + continues.cumprod(1).sum(1)).minimum(state.budgets - state.written) * is_live
    columns = state.written[:, None] + torch.arange(tokens_per_row, device=sampled.device)
    state.tokens.scatter_(1, columns, sampled)
    state.logprobs.scatter_(1, columns, logprobs)
    state.written.add_(accepted)
    state.positions.add_(accepted)
    window = accepted[:, None] + torch.arange(state.recent.shape[1], device=sampled.device)
    state.recent.copy_(torch.cat((state.recent, sampled), 1).gather(1, window))
    has_stopped = is_live & is_stop[state.recent[:, -1]]
    state.budgets.copy_(torch.where(has_stopped, state.written, state.budgets))


def _width(tokens_per_row: int) -> int:
    return max(next_power_of_2(tokens_per_row), _MIN_WIDTH)


@triton.jit(
    do_not_specialize=[
        "draft_width",
        "tokens_per_row",
        "pages_stride",
        "padding_page",
        "max_positions",
    ]
)
def _start_step(
    state: tl.tuple, drafts: tl.tensor, out: tl.tuple, draft_width: tl.int32,
    tokens_per_row: tl.int32, pages_stride: tl.int32, padding_page: tl.int32,
    max_positions: tl.int32, PAGE: tl.constexpr, RECENT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, index = tl.program_id(0), tl.arange(0, WIDTH)
    offset, valid = row * tokens_per_row + index, index < tokens_per_row
    is_live = tl.load(state.written + row) < tl.load(state.budgets + row)
    first = tl.where(is_live, tl.load(state.positions + row), 0)
    position = first + index
    draft_tokens = tl.load(drafts + row * draft_width + index - 1, valid & (index > 0), -1)
    token = tl.where(index == 0, tl.load(state.recent + (row + 1) * RECENT - 1), draft_tokens)
    page = tl.load(state.page_table + row * pages_stride + position // PAGE, valid & is_live, 0)
    tl.store(out.tokens + offset, tl.maximum(token, 0), valid)
    tl.store(out.seeds + offset, tl.load(state.seeds + row), valid)
    tl.store(out.positions + offset, tl.minimum(position, max_positions - 1), valid)
    tl.store(out.pages + offset, tl.where(is_live, page, padding_page), valid)
    tl.store(out.slots + offset, position % PAGE, valid)
    tl.store(out.padding + offset, ~is_live | (token < 0), valid)
    tl.store(out.kv_lengths + row, tl.where(is_live, first + tokens_per_row, 0))


@triton.jit(do_not_specialize=["draft_width", "tokens_per_row", "output_stride"])
def _finish_step(
    state: tl.tuple, drafts: tl.tensor, sampled: tl.tensor, logprobs: tl.tensor,
    is_stop: tl.tensor, discard: tl.tensor, draft_width: tl.int32, tokens_per_row: tl.int32,
    output_stride: tl.int32, RECENT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, index = tl.program_id(0), tl.arange(0, WIDTH)
    written, budget = tl.load(state.written + row), tl.load(state.budgets + row)
    if (written >= budget) | (tl.load(discard) != 0):
        return
    sampled += row * tokens_per_row
    token = tl.load(sampled + index, index < tokens_per_row, 0)
    draft = tl.load(drafts + row * draft_width + index, index < draft_width, -1)
    stops = tl.load(is_stop + token) != 0
    continues = (token == draft) & ~stops & (index < tokens_per_row - 1)
    accepted = tl.minimum(tl.min(tl.where(continues, WIDTH, index)) + 1, budget - written)

    window = accepted + tl.arange(0, RECENT)
    old = tl.load(state.recent + row * RECENT + window, window < RECENT, 0)
    recent = old + tl.load(sampled + window - RECENT, window >= RECENT, 0)
    position = tl.load(state.positions + row)
    counter = tl.arange(0, 4)
    # The counters nest: a step with a right draft also has a draft, and is also a live step.
    level = tl.sum(tl.where(index == 0, (draft >= 0).to(tl.int32) + (draft == token), 0))
    draft_counts = tl.load(state.draft_counts + 3 * row + counter, counter < 3) + (counter <= level)
    tl.debug_barrier()

    offset, is_accepted = row * output_stride + written + index, index < accepted
    tl.store(state.tokens + offset, token, is_accepted)
    tl.store(
        state.logprobs + offset,
        tl.load(logprobs + row * tokens_per_row + index, is_accepted),
        is_accepted,
    )
    tl.store(state.recent + row * RECENT + tl.arange(0, RECENT), recent)
    tl.store(state.positions + row, position + accepted)
    tl.store(state.written + row, written + accepted)
    tl.store(state.draft_counts + 3 * row + counter, draft_counts, counter < 3)
    if tl.max((stops & is_accepted).to(tl.int32)) > 0:
        tl.store(state.budgets + row, written + accepted)
