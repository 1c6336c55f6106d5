"""Dispatch packing for an all-to-all of exact sizes, in training and prefill.

A token's message is sent once to each rank that holds any of its experts. Each copy numbers the
experts from the destination rank's first expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.nvfp4 import Quantized
from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import cdiv, next_power_of_2
from .combine import copy_to_rows
from .messages import message_layout, message_parts, messages_reference, part_offsets

_TOKENS_PER_PROGRAM = 1024


class Routes(NamedTuple):
    """What this rank sends to each rank. Both indices count within a slot's destination rank.

    counts: [ranks, 2] int32, the messages to send to each rank, and the rows to expect back.
    message_indices: [tokens, top_k] int32, the token's message. Only a token's first slot for each
        rank has one, and its other slots have -1.
    reply_indices: [tokens, top_k] int32, each slot's row in the destination's reply.
    """

    counts: Tensor
    message_indices: Tensor
    reply_indices: Tensor


class PackedMessages(NamedTuple):
    """The send buffer, and the indices into it and into the replies.

    messages: [max messages, bytes] uint8, sorted by destination rank and then by token. Rows past
        the last message are undefined.
    message_index: [tokens, top_k] int32, the rows of `messages` that hold each token, or -1.
    returned_index: [tokens, top_k] int32, each slot's row in the concatenated replies, or -1.
    """

    messages: Tensor
    message_index: Tensor
    returned_index: Tensor


def plan_routes(ids: Tensor, experts: int, ranks: int) -> Routes:
    """Count and number the messages for each of `ranks`, which hold `experts` experts each.

    ids: [tokens, top_k] int32, global expert ids, or -1 for none.
    """
    if not uses_reference(ids):
        routes = Routes(ids.new_empty(ranks, 2), torch.empty_like(ids), torch.empty_like(ids))
        tokens, top_k = ids.shape
        _plan_routes[(ranks, max(cdiv(tokens, _TOKENS_PER_PROGRAM), 1))](
            ids, *routes, tokens, experts, top_k, next_power_of_2(top_k), _TOKENS_PER_PROGRAM,
            num_warps=16,
        )  # fmt: skip
        return routes
    is_row = ids // experts == torch.arange(ranks, device=ids.device)[:, None, None]
    flags = torch.stack((is_row & (is_row.cumsum(2) == 1), is_row)).flatten(2)
    indices = (flags.cumsum(2) * flags).sum(1, dtype=torch.int32) - 1
    return Routes(flags.sum(2, dtype=torch.int32).T.contiguous(), *indices.view(2, *ids.shape))


def pack_routed(x: Tensor | Quantized, ids: Tensor, experts: int, routes: Routes) -> PackedMessages:
    """Pack the tokens `x` [tokens, H], BF16 or NVFP4, into the messages that `routes` plans.

    The buffer has the worst-case size, so the host need not wait for `routes.counts`.
    """
    (tokens, top_k), ranks = ids.shape, len(routes.counts)
    if not uses_reference(ids):
        parts = message_parts(x)
        offsets = part_offsets(x, top_k)
        max_messages = tokens * min(ranks, top_k)
        messages = ids.new_empty(max_messages, offsets[-1], dtype=torch.uint8)
        out = PackedMessages(messages, torch.empty_like(ids), torch.empty_like(ids))
        _pack_routed[(tokens,)](
            tuple(parts), ids, *routes, *out, experts, ranks, next_power_of_2(ranks),
            *message_layout(parts, offsets, top_k),
        )  # fmt: skip
        return out
    rank_starts = (routes.counts.cumsum(0, dtype=torch.int32) - routes.counts)[ids // experts]
    message_index, returned_index = (
        torch.where(indices >= 0, first + indices, -1)
        for indices, first in zip(routes[1:], rank_starts.unbind(2), strict=True)
    )
    token_messages, is_sent = messages_reference(x, ids, routes.reply_indices), message_index >= 0
    messages = copy_to_rows(token_messages, message_index, int(routes.counts[:, 0].sum()))
    first_expert = ids[is_sent, None] // experts * experts
    messages.view(torch.int32)[message_index[is_sent], :top_k] -= first_expert
    return PackedMessages(messages, message_index, returned_index)


@quick_launch
@triton.jit(do_not_specialize=["tokens", "experts"])
def _plan_routes(
    ids: tl.tensor, counts: tl.tensor, message_indices: tl.tensor, reply_indices: tl.tensor,
    tokens: tl.int32, experts: tl.int32,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Number one tile of tokens' messages to one rank. Slots with no expert are left unset."""
    rank, choice = tl.program_id(0), tl.arange(0, CHOICES)[None, :]
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    slot, first_expert = token * TOP_K + choice, rank * experts
    earlier_messages, earlier_rows = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.int32)
    for back in range(1, tl.program_id(1) + 1):
        expert = tl.load(ids + slot - back * (TILE * TOP_K), choice < TOP_K, -1) - first_expert
        rows = tl.sum(((expert >= 0) & (expert < experts)).to(tl.int32), 1)
        earlier_messages += (rows > 0).to(tl.int32)
        earlier_rows += rows

    expert = tl.load(ids + slot, (token < tokens) & (choice < TOP_K), -1) - first_expert
    is_for_rank = (expert >= 0) & (expert < experts)
    nth_for_rank = tl.cumsum(is_for_rank.to(tl.int32), 1)
    rows = tl.max(nth_for_rank, 1)
    messages_so_far = tl.sum(earlier_messages) + tl.cumsum((rows > 0).to(tl.int32), 0)
    rows_so_far = tl.sum(earlier_rows) + tl.cumsum(rows, 0)
    message = messages_so_far[:, None] - 1
    tl.store(message_indices + slot, tl.where(nth_for_rank == 1, message, -1), is_for_rank)
    tl.store(reply_indices + slot, (rows_so_far - rows)[:, None] + nth_for_rank - 1, is_for_rank)
    if tl.program_id(1) == tl.num_programs(1) - 1:
        tl.store(counts + 2 * rank, tl.max(messages_so_far))
        tl.store(counts + 2 * rank + 1, tl.max(rows_so_far))


@quick_launch
@triton.jit(do_not_specialize=["experts"])
def _pack_routed(
    parts: tl.tuple, ids: tl.tensor, counts: tl.tensor, message_indices: tl.tensor,
    reply_indices: tl.tensor, messages: tl.tensor, message_index: tl.tensor,
    returned_index: tl.tensor, experts: tl.int32, RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr,
    OFFSETS: tl.constexpr, WIDTHS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    """Write one token's message for each of its destination ranks."""
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES)
    slot, valid = token * TOP_K + choice, choice < TOP_K
    expert = tl.load(ids + slot, valid, -1)
    message_in_rank = tl.load(message_indices + slot, expert >= 0, -1)
    reply_index = tl.load(reply_indices + slot, expert >= 0, -1)
    rank = tl.arange(0, PADDED_RANKS)[None, :]
    is_earlier = ((rank + 1) * experts <= expert[:, None]) & (rank < RANKS)
    first_message = tl.sum(tl.load(counts + 2 * rank + 0 * choice[:, None], is_earlier, 0), 1)
    first_row = tl.sum(tl.load(counts + 2 * rank + 1 + 0 * choice[:, None], is_earlier, 0), 1)
    is_sent = message_in_rank >= 0
    index = tl.where(is_sent, first_message + message_in_rank, -1)
    tl.store(message_index + slot, index, valid)
    tl.store(returned_index + slot, first_row + reply_index, valid)

    message = (messages + index.to(tl.int64) * OFFSETS[len(WIDTHS)])[:, None]
    routes, is_route = message.to(tl.pointer_type(tl.int32)), is_sent[:, None] & valid[None, :]
    first_expert = (expert // experts * experts)[:, None]
    tl.store(routes + choice[None, :], expert[None, :] - first_expert, is_route)
    tl.store(routes + TOP_K + choice[None, :], reply_index[None, :], is_route)
    for part in tl.static_range(len(WIDTHS)):
        source, target = parts[part] + token * WIDTHS[part], message + OFFSETS[part]
        _copy_to_each(source, target, is_sent, WIDTHS[part], PADDED[part])


@triton.jit
def _copy_to_each(
    source: tl.tensor, targets: tl.tensor, is_sent: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, PADDED)[None, :]
    values = tl.load(source + column, column < WIDTH)
    tl.store(targets + column, values, is_sent[:, None] & (column < WIDTH))
