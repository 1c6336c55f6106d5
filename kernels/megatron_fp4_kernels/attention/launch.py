"""Attention's entry points, which choose the reference, portable or Hopper kernels.

Both take `qkv` [tokens, KV heads, q_heads_per_kv + 2, D] BF16, and return
[tokens, KV heads, q_heads_per_kv, D] BF16.
"""

from typing import Any

import torch
from torch import Tensor

from ..runtime.kernel_path import is_hopper, uses_reference
from ..runtime.tiles import DECODE_ROWS, TUNED_HEAD_DIM
from . import hopper
from .backward import attention_backward
from .cache import PagedCache
from .decode import PROGRAMS_PER_SM, attend_segments, decode_attention, decode_programs
from .forward import attention_forward
from .hopper import decode_fp8
from .jobs import DecodeTiling
from .reference import attention_reference
from .sequences import Sequences

# Each of the Hopper backward's two consumers takes half of a head's columns, and needs 32.
_SMALLEST_ONE_PASS_HEAD = 64


def packed_attention(qkv: Tensor, sequences: Sequences, scale: float) -> Tensor:
    """Differentiable attention without a cache. `sequences` must cover every token of `qkv`."""
    if uses_reference(qkv):
        return attention_reference(qkv, sequences, scale)
    return _PackedAttention.apply(qkv, sequences, scale)


def paged_attention(qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache) -> Tensor:
    """Prefill or decode attention over `cache`, which must already hold the tokens of `qkv`.

    The output of padding tokens is zero.
    """
    if uses_reference(qkv):
        return attention_reference(qkv, sequences, scale, cache)
    if sequences.lengths is None:
        attend = hopper.attend_segments if is_hopper(qkv.device) else attend_segments
        if _uses_fp8_decode(qkv.device, qkv.shape[2] - 2, qkv.shape[3], cache.is_fp8):
            attend = decode_fp8.attend_segments
        return decode_attention(qkv, sequences, scale, cache, attend)
    return attention_forward(qkv, sequences, scale, cache, None)


def decode_tiling(
    device: torch.device, kv_heads: int, q_heads_per_kv: int, head_dim: int, is_fp8: bool
) -> DecodeTiling:
    """Return the tiling of the kernel that will decode these heads, for `plan_jobs`."""
    rows, per_sm = DECODE_ROWS, PROGRAMS_PER_SM
    if _uses_fp8_decode(device, q_heads_per_kv, head_dim, is_fp8):
        rows, per_sm = decode_fp8.JOB_ROWS, decode_fp8.PROGRAMS_PER_SM
    return DecodeTiling(
        rows // q_heads_per_kv, decode_programs(device, kv_heads, per_sm) // kv_heads
    )


def _uses_fp8_decode(
    device: torch.device, q_heads_per_kv: int, head_dim: int, is_fp8: bool
) -> bool:
    fits = head_dim == decode_fp8.HEAD_DIM and q_heads_per_kv <= decode_fp8.JOB_ROWS
    return is_fp8 and fits and is_hopper(device)


def _uses_gluon(qkv: Tensor) -> bool:
    return is_hopper(qkv.device) and qkv.shape[3] <= TUNED_HEAD_DIM


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, sequences: Sequences, scale: float) -> Tensor:
        tokens, kv_heads, group_heads, _ = qkv.shape
        lse = qkv.new_empty(kv_heads * (group_heads - 2), tokens, dtype=torch.float32)
        if _uses_gluon(qkv):
            out = hopper.attention_forward(qkv, sequences, scale, lse)
        else:
            out = attention_forward(qkv, sequences, scale, None, lse)
        ctx.sequences, ctx.scale = sequences, scale
        ctx.save_for_backward(qkv, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        qkv, out, lse = ctx.saved_tensors
        is_one_pass = _uses_gluon(qkv) and qkv.shape[3] >= _SMALLEST_ONE_PASS_HEAD
        backward = hopper.attention_backward if is_one_pass else attention_backward
        qkv_grad = backward(grad.contiguous(), qkv, out, lse, ctx.sequences, ctx.scale)
        return qkv_grad, None, None
