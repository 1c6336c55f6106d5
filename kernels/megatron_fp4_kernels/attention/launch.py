"""Attention's entry points. Both return [tokens, KV heads, q_heads_per_kv, D] BF16."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.kernel_path import is_hopper, uses_reference
from ..runtime.tiles import TUNED_HEAD_DIM
from . import hopper
from .backward import attention_backward
from .cache import PagedCache
from .decode import decode_attention, fold_segments
from .forward import attention_forward
from .reference import attention_reference
from .sequences import Sequences


def packed_attention(qkv: Tensor, sequences: Sequences, scale: float) -> Tensor:
    """Attention within whole `sequences`, which must cover every token. It is differentiable."""
    if uses_reference(qkv):
        return attention_reference(qkv, sequences, scale)
    return _PackedAttention.apply(qkv, sequences, scale)


def paged_attention(qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache) -> Tensor:
    """Attention to `cache`, which already holds these tokens. The rows of padding are zero."""
    if uses_reference(qkv):
        return attention_reference(qkv, sequences, scale, cache)
    if sequences.lengths is None:
        fold = hopper.fold_segments if is_hopper(qkv.device) else fold_segments
        return decode_attention(qkv, sequences, scale, cache, fold)
    return attention_forward(qkv, sequences, scale, cache, None)


def _uses_gluon(qkv: Tensor) -> bool:
    return is_hopper(qkv.device) and qkv.shape[3] <= TUNED_HEAD_DIM


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, sequences: Sequences, scale: float) -> Tensor:
        tokens, kv_heads, slots, _ = qkv.shape
        lse = qkv.new_empty(kv_heads * (slots - 2), tokens, dtype=torch.float32)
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
        backward = hopper.attention_backward if _uses_gluon(qkv) else attention_backward
        qkv_grad = backward(grad.contiguous(), qkv, out, lse, ctx.sequences, ctx.scale)
        return qkv_grad, None, None
