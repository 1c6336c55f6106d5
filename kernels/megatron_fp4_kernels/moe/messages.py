"""The message format in which expert-parallel dispatch sends a token to another rank.

A message is one row of bytes. It starts with the token's `top_k` expert ids and `top_k` reply
indices, in int32. The token's activations follow in parts: the BF16 values, or the NVFP4 codes,
block scales and global scale. Each part starts at a multiple of 16 bytes.

The experts' rank sends back one output row for each slot that it serves. A slot's reply index is
its position among the rows which that rank returns to the token's rank.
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


class ReceivedTokens(NamedTuple):
    """The tokens that this rank has received, in order of their source rank.

    x: [tokens, H], in BF16 or NVFP4.
    expert_ids: [tokens, top_k] int32, the local index of each slot's expert, or -1 if it is remote.
    targets: [tokens, top_k] int32, each local slot's row in the buffer that this rank sends back.
    """

    x: Tensor | Quantized
    expert_ids: Tensor
    targets: Tensor


def unpack_tokens(
    messages: Tensor, like: Tensor | Quantized, top_k: int, local_experts: range, senders: Tensor
) -> ReceivedTokens:
    """Unpack the received `messages` [tokens, bytes] uint8 into tokens in the format of `like`.

    local_experts: this rank's experts, in the numbering that the messages use.
    senders: [ranks, 2] int32, the messages from each rank, and the reply rows reserved for it.
    """
    tokens, width = len(messages), like.shape[1]
    x: Tensor | Quantized
    if isinstance(like, Quantized):
        x = empty_quantized(tokens, width, messages.device, keep_unpacked=True)
    else:
        x = like.new_empty(tokens, width)
    parts, offsets = message_parts(x), part_offsets(x, top_k)
    if not uses_reference(messages):
        ids, targets = (messages.new_empty(tokens, top_k, dtype=torch.int32) for _ in range(2))
        _unpack_tokens[(tokens,)](
            messages, tuple(parts), getattr(x, "unpacked", None), ids, targets, local_experts.start,
            len(local_experts), senders, len(senders), next_power_of_2(len(senders)),
            *message_layout(parts, offsets, top_k), width, padded_blocks(width), launch_pdl=True,
        )  # fmt: skip
        return ReceivedTokens(x, ids, targets)
    for part, first in zip(parts, offsets, strict=False):
        part.copy_(messages[:, first : first + part.shape[1]])
    ids, reply_indices = messages[:, : 8 * top_k].view(torch.int32).chunk(2, 1)
    is_local = (ids >= local_experts.start) & (ids < local_experts.stop)
    sent, reserved = senders.unbind(1)
    reply_starts = (reserved.cumsum(0, dtype=torch.int32) - reserved).repeat_interleave(sent)
    local_ids = torch.where(is_local, ids - local_experts.start, -1)
    return ReceivedTokens(x, local_ids, reply_starts[:, None] + reply_indices)


def messages_reference(x: Tensor | Quantized, ids: Tensor, reply_indices: Tensor) -> Tensor:
    """Return each token's message, [tokens, bytes] uint8. The indices are [tokens, top_k] int32."""
    offsets = part_offsets(x, ids.shape[1])
    messages = ids.new_empty(len(ids), offsets[-1], dtype=torch.uint8)
    routes = torch.cat((ids, reply_indices), 1).view(torch.uint8)
    for part, first in zip((routes, *message_parts(x)), (0, *offsets), strict=False):
        messages[:, first : first + part.shape[1]] = part
    return messages


def message_parts(x: Tensor | Quantized) -> list[Tensor]:
    """Return the tensors of `x` that a message carries, as [tokens, bytes] uint8 views."""
    tensors = (x.codes, x.scales, x.global_scale[:, None]) if isinstance(x, Quantized) else (x,)
    return [tensor.view(torch.uint8) for tensor in tensors]


def part_offsets(x: Tensor | Quantized, top_k: int) -> list[int]:
    """Return the byte offset of each part in a message, and then the message's length."""
    widths = (8 * top_k, *(part.shape[1] for part in message_parts(x)))
    return list(accumulate(round_up(width, 16) for width in widths))


def message_layout(parts: list[Tensor], offsets: list[int], top_k: int) -> tuple[object, ...]:
    """Return the kernels' constexprs OFFSETS, WIDTHS, PADDED, TOP_K and CHOICES."""
    widths = tuple(part.shape[1] for part in parts)
    return (
        tuple(offsets),
        widths,
        tuple(map(next_power_of_2, widths)),
        top_k,
        next_power_of_2(top_k),
    )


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
    OFFSETS: tl.constexpr, WIDTHS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr,
    CHOICES: tl.constexpr, K: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, CHOICES)
    message += token * OFFSETS[len(WIDTHS)]
    routes, valid = message.to(tl.pointer_type(tl.int32)), choice < TOP_K
    expert = tl.load(routes + choice, valid, -1) - first_expert
    reply_index = tl.load(routes + TOP_K + choice, valid, 0)
    rank = tl.arange(0, PADDED_RANKS)
    is_earlier = tl.cumsum(tl.load(senders + 2 * rank, rank < RANKS, 0), 0) <= token
    reply_index += tl.sum(tl.where(is_earlier, tl.load(senders + 2 * rank + 1, rank < RANKS, 0), 0))
    if unpacked is not None:
        scales = (message + OFFSETS[1]).to(tl.pointer_type(tl.float8e4nv))
        values = load_unpacked(message + OFFSETS[0], scales, 0, K, BLOCKS)
        columns = block_columns(BLOCKS)
        tl.store(unpacked + token * K + columns, values.to(tl.bfloat16), columns < K)
    slot = token * TOP_K + choice
    tl.store(ids + slot, tl.where((expert >= 0) & (expert < experts), expert, -1), valid)
    tl.store(targets + slot, reply_index, valid)
    for part in tl.static_range(len(WIDTHS)):
        copy_bytes(
            message + OFFSETS[part], parts[part] + token * WIDTHS[part], WIDTHS[part], PADDED[part]
        )
