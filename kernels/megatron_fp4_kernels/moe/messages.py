"""The message in which a token travels to another rank's experts.

It is a row of bytes: the token's routes, then its parts, each at a multiple of 16. A route is an
expert and a place: the row's number among those that this expert's rank sends back to the token's.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.nvfp4 import Quantized
from ..formats.quantize import block_columns, empty_quantized, load_unpacked, padded_blocks
from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import next_power_of_2, round_up


class Arrivals(NamedTuple):
    """The tokens of all ranks, in order of rank.

    expert_ids: [tokens, top_k] int32, among this rank's experts, and -1 for the others.
    targets: [tokens, top_k] int32, where each of this rank's rows goes in its reply.
    """

    x: Tensor | Quantized
    expert_ids: Tensor
    targets: Tensor


def unpack_tokens(
    messages: Tensor, like: Tensor | Quantized, top_k: int, own_experts: range, senders: Tensor
) -> Arrivals:
    """Open the `messages` of all ranks, whose tokens have the format of `like`.

    `own_experts` are this rank's, as the messages number them.
    `senders` is [ranks, 2] int32: each rank's messages, and its places in the reply.
    """
    tokens, width = len(messages), like.shape[1]
    x: Tensor | Quantized
    if isinstance(like, Quantized):
        x = empty_quantized(tokens, width, messages.device, keep_unpacked=True)
    else:
        x = like.new_empty(tokens, width)
    parts, edges = message_parts(x), message_edges(x, top_k)
    if not uses_reference(messages):
        ids, targets = (messages.new_empty(tokens, top_k, dtype=torch.int32) for _ in range(2))
        _unpack_tokens[(tokens,)](
            messages, tuple(parts), getattr(x, "unpacked", None), ids, targets, own_experts.start,
            len(own_experts), senders, len(senders), next_power_of_2(len(senders)),
            *message_layout(parts, edges, top_k), width, padded_blocks(width), launch_pdl=True,
        )  # fmt: skip
        return Arrivals(x, ids, targets)
    for part, first in zip(parts, edges, strict=False):
        part.copy_(messages[:, first : first + part.shape[1]])
    ids, places = messages[:, : 8 * top_k].view(torch.int32).chunk(2, 1)
    is_ours = (ids >= own_experts.start) & (ids < own_experts.stop)
    sent, reserved = senders.unbind(1)
    first_places = (reserved.cumsum(0, dtype=torch.int32) - reserved).repeat_interleave(sent)
    local_ids = torch.where(is_ours, ids - own_experts.start, -1)
    return Arrivals(x, local_ids, first_places[:, None] + places)


def messages_reference(x: Tensor | Quantized, ids: Tensor, places: Tensor) -> Tensor:
    """Each token's message, [tokens, bytes] uint8. `ids` and `places` are [tokens, top_k] int32."""
    edges = message_edges(x, ids.shape[1])
    messages = ids.new_empty(len(ids), edges[-1], dtype=torch.uint8)
    routes = torch.cat((ids, places), 1).view(torch.uint8)
    for part, first in zip((routes, *message_parts(x)), (0, *edges), strict=False):
        messages[:, first : first + part.shape[1]] = part
    return messages


def message_parts(x: Tensor | Quantized) -> list[Tensor]:
    """What travels of `x`, as [tokens, bytes] uint8 views."""
    tensors = (x.codes, x.scales, x.global_scale[:, None]) if isinstance(x, Quantized) else (x,)
    return [tensor.view(torch.uint8) for tensor in tensors]


def message_edges(x: Tensor | Quantized, top_k: int) -> list[int]:
    """Where each part starts in a message, and then the message's length."""
    widths = (8 * top_k, *(part.shape[1] for part in message_parts(x)))
    return list(accumulate(round_up(width, 16) for width in widths))


def message_layout(parts: list[Tensor], edges: list[int], top_k: int) -> tuple[object, ...]:
    widths = tuple(part.shape[1] for part in parts)
    return tuple(edges), widths, tuple(map(next_power_of_2, widths)), top_k, next_power_of_2(top_k)


@triton.jit
def copy_bytes(
    source: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    column = tl.arange(0, PADDED)
    tl.store(target + column, tl.load(source + column, column < WIDTH), column < WIDTH)


@quick_launch
@triton.jit(do_not_specialize=["first_expert", "experts"])
def _unpack_tokens(
    message: tl.tensor, parts: tl.tuple, unpacked: tl.tensor, ids: tl.tensor, targets: tl.tensor,
    first_expert: tl.int32, experts: tl.int32,
    senders: tl.tensor, RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr,
    EDGES: tl.constexpr, WIDTHS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr,
    CHOICES: tl.constexpr, K: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES)
    message += token * EDGES[len(WIDTHS)]
    routes, real = message.to(tl.pointer_type(tl.int32)), choice < TOP_K
    expert = tl.load(routes + choice, real, -1) - first_expert
    place = tl.load(routes + TOP_K + choice, real, 0)
    rank = tl.arange(0, PADDED_RANKS)
    is_earlier = tl.cumsum(tl.load(senders + 2 * rank, rank < RANKS, 0), 0) <= token
    place += tl.sum(tl.where(is_earlier, tl.load(senders + 2 * rank + 1, rank < RANKS, 0), 0))
    if unpacked is not None:
        scales = (message + EDGES[1]).to(tl.pointer_type(tl.float8e4nv))
        values, columns = (
            load_unpacked(message + EDGES[0], scales, 0, K, BLOCKS),
            block_columns(BLOCKS),
        )
        tl.store(unpacked + token * K + columns, values.to(tl.bfloat16), columns < K)
    slot = token * TOP_K + choice
    tl.store(ids + slot, tl.where((expert >= 0) & (expert < experts), expert, -1), real)
    tl.store(targets + slot, place, real)
    for part in tl.static_range(len(WIDTHS)):
        copy_bytes(
            message + EDGES[part], parts[part] + token * WIDTHS[part], WIDTHS[part], PADDED[part]
        )
