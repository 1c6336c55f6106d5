"""The FP8 KV cache's format: E4M3 codes, with a power-of-two scale for each token and head.

A code times such a scale is exact in BF16. So the learner, which fake-quantises its keys and
values, holds exactly the values that the sampler reads from the cache, and quantising them again
changes nothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.triton_compat import compiles_for_tcgen05
from .fp8 import scales_for, scales_reference

_E4M3_MAX = tl.constexpr(448.0)
# A BF16 with the exponent and mantissa bits of an E4M3 is smaller than it by this factor.
_E4M3_TO_BF16 = tl.constexpr(2.0**120)
# A scale times that factor must be finite, so values saturate at 448 × 128.
_MIN_SCALE, _MAX_SCALE = tl.constexpr(2.0**-60), tl.constexpr(2.0**7)


def round_keys_and_values(qkv: Tensor) -> Tensor:
    """Fake-quantise the keys and values in `qkv`, in place, with a straight-through gradient.

    qkv: [tokens, KV heads, q_heads_per_kv + 2, D] BF16. Its last two heads are the key and value.
    This is the reference. The RoPE kernel does the same in its epilogue.
    """
    return _Round.apply(qkv)


def encode_reference(heads: Tensor) -> tuple[Tensor, Tensor]:
    """Return the E4M3 codes [..., D] and the FP32 scales [...] of `heads` [..., D] BF16."""
    scales = scales_reference(heads.abs().amax(-1).float())
    scales = scales.clamp(_MIN_SCALE.value, _MAX_SCALE.value)
    codes = (heads / scales[..., None]).clamp(-_E4M3_MAX.value, _E4M3_MAX.value)
    return codes.to(torch.float8_e4m3fn), scales


def decode_reference(codes: Tensor, scales: Tensor) -> Tensor:
    """Return `codes` [..., D] E4M3 times `scales` [...] FP32, as BF16."""
    return (codes.float() * scales[..., None]).bfloat16()


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor) -> Tensor:
        ctx.mark_dirty(qkv)
        qkv[:, :, -2:] = decode_reference(*encode_reference(qkv[:, :, -2:]))
        return qkv

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@triton.jit
def encode(low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Quantise BF16 heads that come as two halves, each [rows, D / 2].

    Returns both halves' E4M3 codes, and the FP32 scales [rows, 1].
    """
    low, high = low.to(tl.float32), high.to(tl.float32)
    amax = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True)
    scales = tl.clamp(scales_for(amax), _MIN_SCALE, _MAX_SCALE)
    inverse = tl.div_rn(1.0, scales)
    return (low * inverse).to(tl.float8e4nv), (high * inverse).to(tl.float8e4nv), scales


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Return `codes` [rows, D] uint8 times `scales` [rows] FP32, as BF16.

    Shifts and masks are faster than the hardware's conversion. The assembly is marked impure
    because Triton otherwise reorders K for a dot operand that it can trace to a narrow load, which
    would change bits. For tcgen05 it is marked pure: there Triton reorders nothing, and its
    pipeliner rejects impure operations.
    """
    unscaled = tl.inline_asm_elementwise(
        """{.reg .b32 t, u;
        prmt.b32 t, $2, 0, 0x9180; shl.b32 t, t, 4; and.b32 $0, t, 0x87F087F0;
        prmt.b32 u, $2, 0, 0xB3A2; shl.b32 u, u, 4; and.b32 $1, u, 0x87F087F0;}""",
        "=&r,=&r,r", [codes], tl.bfloat16, compiles_for_tcgen05(), 4,
    )  # fmt: skip
    return unscaled * (scales * _E4M3_TO_BF16).to(tl.bfloat16)[:, None]


@triton.jit
def decode_pairs(pairs: tl.tensor, scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the first and the second code of each int16 in `pairs`, times `scales` FP32, as BF16.

    Both results keep the layout of `pairs`, so no value moves between threads.
    """
    first, second = tl.inline_asm_elementwise(
        """{.reg .b32 t, u;
        prmt.b32 t, $2, 0, 0xA280; shl.b32 t, t, 4; and.b32 $0, t, 0x87F087F0;
        prmt.b32 u, $2, 0, 0xB391; shl.b32 u, u, 4; and.b32 $1, u, 0x87F087F0;}""",
        "=&r,=&r,r", [pairs], (tl.bfloat16, tl.bfloat16), True, 2,
    )  # fmt: skip
    factors = (scales * _E4M3_TO_BF16).to(tl.bfloat16)
    return first * factors, second * factors
