"""The Hopper backward's launcher."""

from functools import partial

import torch
from torch import Tensor

from ...runtime import warp_groups as wg
from ...runtime.descriptors import tile_descriptor
from ...runtime.kernel_path import multiprocessors, to_device
from ...runtime.sizes import KEY_BLOCK
from ..sequences import Sequences
from . import fixed_point
from .blocks import block_descriptor
from .gradients import attention_gradients
from .key_schedule import choose_splits, plan_programs


def attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    """Return the gradient of `qkv`. Shapes are those of the portable `attention_backward`."""
    tokens, kv_heads, q_heads_per_kv, head_dim = out.shape
    heads = kv_heads, q_heads_per_kv
    splits, programs = sequences.cached(("backward", *heads), partial(_plan, sequences, *heads))
    buffers = fixed_point.prepare(grad, qkv, out, lse, sequences)
    partials = qkv.new_empty(tokens, kv_heads, splits, 2, head_dim)
    attention_gradients[(len(programs),)](
        block_descriptor(qkv), block_descriptor(grad),
        tile_descriptor(buffers.row_stats, (1, KEY_BLOCK), wg.UNSWIZZLED),
        wg.row_range_descriptor(buffers.sums, KEY_BLOCK, head_dim // 2), buffers.maxima,
        block_descriptor(partials), programs, splits, *heads, scale, **wg.LAUNCH,
    )  # fmt: skip
    qkv_grad = torch.empty_like(qkv)
    fixed_point.finish(buffers, partials, qkv_grad, sequences, scale)
    return qkv_grad


def _plan(sequences: Sequences, kv_heads: int, q_heads_per_kv: int) -> tuple[int, Tensor]:
    bounds, device = sequences.bounds, sequences.cu_seqlens.device
    processors = multiprocessors(device)
    splits = choose_splits(bounds, kv_heads, q_heads_per_kv, processors)
    programs = plan_programs(bounds, kv_heads * splits, q_heads_per_kv // splits, processors)
    return splits, to_device(torch.from_numpy(programs).int(), device)
