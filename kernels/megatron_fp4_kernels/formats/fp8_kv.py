"""Keys and values in E4M3, with a power-of-two scale for each token and head.

A code times such a scale is exact in BF16. So the learner holds the very values that the cache
gives back, and rounding them again changes nothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.triton_compat import compiles_for_tcgen05

_LARGEST = tl.constexpr(448.0)
# A BF16 with the exponent and mantissa bits of an E4M3 is smaller than it by this factor.
_E4M3_TO_BF16 = tl.constexpr(2.0**120)
# A scale times that factor must be finite, so values saturate at 448 × 128.
_LEAST_SCALE, _MOST_SCALE = tl.constexpr(2.0**-60), tl.constexpr(2.0**7)
# Added to an FP32's bits, this carries into the exponent if the mantissa is above 448's.
_CARRY = tl.constexpr(0x1FFFFF)


def round_keys_and_values(qkv: Tensor) -> Tensor:
    """Round the last two heads of `qkv` [tokens, KV heads, q_heads_per_kv + 2, D] BF16, in place.

    The gradient passes straight through.
    """
    return _Round.apply(qkv)


def encode_reference(heads: Tensor) -> tuple[Tensor, Tensor]:
    """The E4M3 codes of `heads` [..., D] BF16, and their scales [...] FP32."""
    bits = heads.abs().amax(-1).float().view(torch.int32)
    scales = (bits + _CARRY.value & 0x7F800000).view(torch.float32) / 256
    scales = scales.clamp(_LEAST_SCALE.value, _MOST_SCALE.value)
    codes = (heads / scales[..., None]).clamp(-_LARGEST.value, _LARGEST.value)
    return codes.to(torch.float8_e4m3fn), scales


def decode_reference(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.float() * scales[..., None]).bfloat16()


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor) -> Tensor:
        ctx.mark_dirty(qkv)
        if uses_reference(qkv):
            qkv[:, :, -2:] = decode_reference(*encode_reference(qkv[:, :, -2:]))
        else:
            _round_heads[(qkv.shape[:2].numel(),)](
                qkv, *qkv.shape[2:], num_warps=1, launch_pdl=True
            )
        return qkv

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@triton.jit
def encode(heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The codes of `heads` [rows, D] BF16, and their scales [rows, 1]."""
    wide = heads.to(tl.float32)
    bits = tl.max(tl.abs(wide), 1, keep_dims=True).to(tl.int32, bitcast=True)
    scales = (bits + _CARRY & 0x7F800000).to(tl.float32, bitcast=True) * (1 / 256)
    scales = tl.clamp(scales, _LEAST_SCALE, _MOST_SCALE)
    return (wide * tl.div_rn(1.0, scales)).to(tl.float8e4nv), scales


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """`codes` [rows, D] uint8 times `scales` [rows] FP32, as BF16.

    Shifts and masks are quicker than the card's conversion. Marked impure, they also keep Triton
    from reordering K for an operand that it can trace to a narrow load, which would change bits.
    For tcgen05 it reorders nothing, and its pipeliner refuses what is impure.
    """
    tiny = tl.inline_asm_elementwise(
        """{.reg .b32 t, u;
        prmt.b32 t, $2, 0, 0x9180; shl.b32 t, t, 4; and.b32 $0, t, 0x87F087F0;
        prmt.b32 u, $2, 0, 0xB3A2; shl.b32 u, u, 4; and.b32 $1, u, 0x87F087F0;}""",
        "=&r,=&r,r", [codes], tl.bfloat16, compiles_for_tcgen05(), 4,
    )  # fmt: skip
    return tiny * (scales * _E4M3_TO_BF16).to(tl.bfloat16)[:, None]


@quick_launch
@triton.jit
def _round_heads(qkv: tl.tensor, SLOTS: tl.constexpr, D: tl.constexpr) -> None:
    await_inputs()
    head = tl.program_id(0).to(tl.int64) * SLOTS + SLOTS - 2 + tl.arange(0, 2)[:, None]
    at = qkv + head * D + tl.arange(0, D)[None, :]
    codes, scales = encode(tl.load(at))
    tl.store(at, codes.to(tl.float32) * scales)
