"""Pack a batch of any size: a token's message goes once to each rank that has experts of its.

Each copy numbers the experts from the first one of the rank that it goes to.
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
from .messages import message_edges, message_layout, message_parts, messages_reference

_TOKENS_AT_ONCE = 1024


class Routes(NamedTuple):
    """What goes to each rank. The places are [tokens, top_k] int32, within a slot's own rank.

    counts: [ranks, 2] int32, the messages to send and the rows to expect back.
    message_places: -1 but for a token's first slot at each rank.
    """

    counts: Tensor
    message_places: Tensor
    row_places: Tensor


class Departures(NamedTuple):
    """The messages in order of rank, then of token. The rows past the last one are undefined.

    message_index: [tokens, top_k] int32, a token's messages among them all, and else -1.
    returned_index: [tokens, top_k] int32, where each slot's row will be in the replies, or -1.
    """

    messages: Tensor
    message_index: Tensor
    returned_index: Tensor


def plan_routes(ids: Tensor, experts: int, ranks: int) -> Routes:
    """For `ids` [tokens, top_k] int32, where -1 is no expert, and each rank has `experts`."""
    if not uses_reference(ids):
        routes = Routes(ids.new_empty(ranks, 2), torch.empty_like(ids), torch.empty_like(ids))
        tokens, top_k = ids.shape
        _plan_routes[(ranks, max(cdiv(tokens, _TOKENS_AT_ONCE), 1))](
            ids, *routes, tokens, experts, top_k, next_power_of_2(top_k), _TOKENS_AT_ONCE,
            num_warps=16,
        )  # fmt: skip
        return routes
    is_row = ids // experts == torch.arange(ranks, device=ids.device)[:, None, None]
    kinds = torch.stack((is_row & (is_row.cumsum(2) == 1), is_row)).flatten(2)
    places = (kinds.cumsum(2) * kinds).sum(1, dtype=torch.int32) - 1
    return Routes(kinds.sum(2, dtype=torch.int32).T.contiguous(), *places.view(2, *ids.shape))


def pack_routed(x: Tensor | Quantized, ids: Tensor, experts: int, routes: Routes) -> Departures:
    """It reserves the worst case, so the host need not know the counts yet."""
    (tokens, top_k), ranks = ids.shape, len(routes.counts)
    if not uses_reference(ids):
        parts, edges, most = message_parts(x), message_edges(x, top_k), tokens * min(ranks, top_k)
        messages = ids.new_empty(most, edges[-1], dtype=torch.uint8)
        out = Departures(messages, torch.empty_like(ids), torch.empty_like(ids))
        _pack_routed[(tokens,)](
            tuple(parts), ids, *routes, *out, experts, ranks, next_power_of_2(ranks),
            *message_layout(parts, edges, top_k),
        )  # fmt: skip
        return out
    firsts = (routes.counts.cumsum(0, dtype=torch.int32) - routes.counts)[ids // experts]
    message_index, returned_index = (
        torch.where(places >= 0, first + places, -1)
        for places, first in zip(routes[1:], firsts.unbind(2), strict=True)
    )
    own, is_sent = messages_reference(x, ids, routes.row_places), message_index >= 0
    messages = copy_to_rows(own, message_index, int(routes.counts[:, 0].sum()))
    lowest = ids[is_sent, None] // experts * experts
    messages.view(torch.int32)[message_index[is_sent], :top_k] -= lowest
    return Departures(messages, message_index, returned_index)


@quick_launch
@triton.jit(do_not_specialize=["tokens", "experts"])
def _plan_routes(
    ids: tl.tensor, counts: tl.tensor, message_places: tl.tensor, row_places: tl.tensor,
    tokens: tl.int32, experts: tl.int32,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A program numbers what goes from one tile to one rank. Slots with no expert stay unset."""
    rank, choice = tl.program_id(0), tl.arange(0, CHOICES)[None, :]
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    slot, lowest = token * TOP_K + choice, rank * experts
    earlier_messages, earlier_rows = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.int32)
    for back in range(1, tl.program_id(1) + 1):
        expert = tl.load(ids + slot - back * (TILE * TOP_K), choice < TOP_K, -1) - lowest
        rows = tl.sum(((expert >= 0) & (expert < experts)).to(tl.int32), 1)
        earlier_messages += (rows > 0).to(tl.int32)
        earlier_rows += rows

    expert = tl.load(ids + slot, (token < tokens) & (choice < TOP_K), -1) - lowest
    is_ours = (expert >= 0) & (expert < experts)
    within = tl.cumsum(is_ours.to(tl.int32), 1)
    rows = tl.max(within, 1)
    messages_so_far = tl.sum(earlier_messages) + tl.cumsum((rows > 0).to(tl.int32), 0)
    rows_so_far = tl.sum(earlier_rows) + tl.cumsum(rows, 0)
    message = messages_so_far[:, None] - 1
    tl.store(message_places + slot, tl.where(within == 1, message, -1), is_ours)
    tl.store(row_places + slot, (rows_so_far - rows)[:, None] + within - 1, is_ours)
    if tl.program_id(1) == tl.num_programs(1) - 1:
        tl.store(counts + 2 * rank, tl.max(messages_so_far))
        tl.store(counts + 2 * rank + 1, tl.max(rows_so_far))


@quick_launch
@triton.jit(do_not_specialize=["experts"])
def _pack_routed(
    parts: tl.tuple, ids: tl.tensor, counts: tl.tensor, message_places: tl.tensor,
    row_places: tl.tensor, messages: tl.tensor, message_index: tl.tensor,
    returned_index: tl.tensor, experts: tl.int32, RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr,
    EDGES: tl.constexpr, WIDTHS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES)
    slot, real = token * TOP_K + choice, choice < TOP_K
    expert = tl.load(ids + slot, real, -1)
    message_place = tl.load(message_places + slot, expert >= 0, -1)
    row_place = tl.load(row_places + slot, expert >= 0, -1)
    rank = tl.arange(0, PADDED_RANKS)[None, :]
    is_earlier = ((rank + 1) * experts <= expert[:, None]) & (rank < RANKS)
    first_message = tl.sum(tl.load(counts + 2 * rank + 0 * choice[:, None], is_earlier, 0), 1)
    first_row = tl.sum(tl.load(counts + 2 * rank + 1 + 0 * choice[:, None], is_earlier, 0), 1)
    is_sent = message_place >= 0
    index = tl.where(is_sent, first_message + message_place, -1)
    tl.store(message_index + slot, index, real)
    tl.store(returned_index + slot, first_row + row_place, real)

    message = (messages + index.to(tl.int64) * EDGES[len(WIDTHS)])[:, None]
    routes, is_route = message.to(tl.pointer_type(tl.int32)), is_sent[:, None] & real[None, :]
    lowest = (expert // experts * experts)[:, None]
    tl.store(routes + choice[None, :], expert[None, :] - lowest, is_route)
    tl.store(routes + TOP_K + choice[None, :], row_place[None, :], is_route)
    for part in tl.static_range(len(WIDTHS)):
        source, target = parts[part] + token * WIDTHS[part], message + EDGES[part]
        _copy_to_each(source, target, is_sent, WIDTHS[part], PADDED[part])


@triton.jit
def _copy_to_each(
    source: tl.tensor, targets: tl.tensor, is_sent: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, PADDED)[None, :]
    values = tl.load(source + column, column < WIDTH)
    tl.store(targets + column, values, is_sent[:, None] & (column < WIDTH))
