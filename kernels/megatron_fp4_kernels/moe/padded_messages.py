"""Dispatch packing with fixed shapes, for decode steps in CUDA graphs.

Each token has one message, which every rank receives. Each pair of ranks reserves `capacity` rows
for the reply.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.nvfp4 import Quantized
from ..runtime.kernel_path import uses_reference
from ..runtime.pdl import await_inputs
from .messages import copy_bytes, message_layout, message_parts, messages_reference, part_offsets

_SLOTS_PER_STEP = 512


def pack_tokens(
    x: Tensor | Quantized, ids: Tensor, experts: int, capacity: int, overflow: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the messages [tokens, bytes] uint8, and each slot's row in the replies, or -1.

    x: [tokens, H], in BF16 or NVFP4.
    ids: [tokens, top_k] int32, global expert ids, or -1 for none. Each rank holds `experts`.
    overflow: [1] int32, which is set if a slot is dropped because it exceeds the `capacity`.
    """
    if not uses_reference(ids):
        parts, offsets = message_parts(x), part_offsets(x, ids.shape[1])
        message = ids.new_empty(len(ids), offsets[-1], dtype=torch.uint8)
        returned = torch.empty_like(ids)
        _pack_tokens[(len(ids),)](
            tuple(parts), ids, message, returned, overflow, experts, capacity,
            *message_layout(parts, offsets, ids.shape[1]), _SLOTS_PER_STEP, launch_pdl=True,
        )  # fmt: skip
        return message, returned
    ranks = (ids // experts).flatten()
    reply_indices = (ranks[:, None] == ranks).tril(-1).sum(1, dtype=torch.int32).view_as(ids)
    overflow |= ((ids >= 0) & (reply_indices >= capacity)).any()
    ids = torch.where(reply_indices < capacity, ids, -1)
    returned = torch.where(ids >= 0, ids // experts * capacity + reply_indices, -1)
    return messages_reference(x, ids, reply_indices), returned


@triton.jit(do_not_specialize=["experts", "capacity"])
def _pack_tokens(
    parts: tl.tuple, ids: tl.tensor, message: tl.tensor, returned: tl.tensor, overflow: tl.tensor,
    experts: tl.int32, capacity: tl.int32, OFFSETS: tl.constexpr, WIDTHS: tl.constexpr,
    PADDED: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one token's message. A slot's reply index counts the earlier slots for its rank."""
    await_inputs()
    token, choice = tl.program_id(0), tl.arange(0, CHOICES)
    message += token * OFFSETS[len(WIDTHS)]
    slot, valid = token * TOP_K + choice, choice < TOP_K
    expert = tl.load(ids + slot, valid, -1)
    first_expert = (expert // experts * experts)[:, None]
    reply_index = tl.zeros((CHOICES,), tl.int32)
    for base in range(0, (token + 1) * TOP_K, SLOTS):
        earlier = base + tl.arange(0, SLOTS)[None, :]
        others = tl.load(ids + earlier, earlier < (token + 1) * TOP_K, -1)
        same_rank = (
            (others >= first_expert) & (others < first_expert + experts) & (earlier < slot[:, None])
        )
        reply_index += tl.sum(same_rank.to(tl.int32), 1)
    tl.store(overflow + choice * 0, 1, (expert >= 0) & (reply_index >= capacity))
    expert = tl.where(reply_index < capacity, expert, -1)
    routes = message.to(tl.pointer_type(tl.int32))
    tl.store(routes + choice, expert, valid)
    tl.store(routes + TOP_K + choice, reply_index, valid)
    tl.store(
        returned + slot,
        tl.where(expert >= 0, expert // experts * capacity + reply_index, -1),
        valid,
    )
    for part in tl.static_range(len(WIDTHS)):
        copy_bytes(
            parts[part] + token * WIDTHS[part], message + OFFSETS[part], WIDTHS[part], PADDED[part]
        )
