"""The sampler's fusion of combine, the residual add, RMSNorm and the NVFP4 quantiser.

A decode step pays about a microsecond for each launch, however small. This kernel gives the bits of
those four operators from one launch: it calls their arithmetic, and rounds to BF16 between them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..formats.nvfp4 import Quantized
from ..formats.quantize import empty_quantized, has_fp4_cores, quantize, store_quantized
from ..moe.combine import Uncombined, combine, combine_columns, load_choices
from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import next_power_of_2
from .residual import add_residual, add_scaled
from .rms_norm import as_gain, normalize, rms_norm

_WARP_COLUMNS, _MAX_WARPS = 256, 16


class Normed(NamedTuple):
    """A sublayer's input. All three are [tokens, H], and `quantized` is `normed` in NVFP4."""

    normed: Tensor
    residual: Tensor
    quantized: Quantized | None = None


def add_and_norm(
    residual: Tensor,
    branch: Tensor | Uncombined,
    multiplier: float,
    weight: Tensor,
    eps: float,
    zero_centered: bool = False,
    quantized: bool = False,
) -> Normed:
    """Add `multiplier * branch` to `residual` [tokens, H] BF16, and normalise the sum.

    branch: [tokens, H] BF16, or the experts' rows that `combine` would sum to that. Their
        positions and weights are read before `await_inputs`, so a GEMM must have run since.
    weight: [H] BF16, the norm's gain.
    quantized: also quantise the normalised rows.

    This has no backward.
    """
    if uses_reference(residual):
        branch = combine(*branch) if isinstance(branch, Uncombined) else branch
        total = add_residual(residual, branch, multiplier)
        normed, _ = rms_norm(total, weight, eps, zero_centered)
        return Normed(normed, total, quantize(normed) if quantized else None)
    tokens, width = residual.shape
    rows, positions, weights = branch if isinstance(branch, Uncombined) else (branch, None, None)
    fp4 = empty_quantized(tokens, width, residual.device, True) if quantized else None
    out = Normed(residual.new_empty(tokens, width), residual.new_empty(tokens, width), fp4)
    padded = next_power_of_2(width)
    fp4_parts = (fp4.codes, fp4.scales, fp4.global_scale, fp4.unpacked) if fp4 else (None,) * 4
    _add_and_norm[(tokens,)](
        residual.contiguous(), rows.contiguous(), positions, weights, weight, out.residual,
        out.normed, *fp4_parts, 0 if positions is None else positions.shape[1], multiplier, eps,
        width, padded, zero_centered, has_fp4_cores(residual), enable_fp_fusion=False,
        num_warps=min(max(padded // _WARP_COLUMNS, 1), _MAX_WARPS), maxnreg=128, launch_pdl=True,
    )  # fmt: skip
    return out


@quick_launch
@triton.jit
def _add_and_norm(
    residual: tl.tensor, rows: tl.tensor, positions: tl.tensor, weights: tl.tensor,
    gain: tl.tensor, new_residual: tl.tensor, normed: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, global_scales: tl.tensor, unpacked: tl.tensor,
    TOP_K: tl.constexpr, MULTIPLIER: tl.constexpr, EPS: tl.constexpr, H: tl.constexpr,
    PADDED: tl.constexpr, ZERO_CENTERED: tl.constexpr, FP4_CORES: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    offset, inside = token * H + column, column < H
    gains = as_gain(tl.load(gain + column, inside, 0.0), ZERO_CENTERED)
    if positions is not None:
        choices = load_choices(positions, weights, token, TOP_K)
    await_inputs()
    previous = tl.load(residual + offset, inside, 0.0)
    if positions is None:
        branch = tl.load(rows + offset, inside, 0.0)
    else:
        branch = combine_columns(rows, choices, column, H).to(tl.bfloat16)
    total = add_scaled(previous, branch, MULTIPLIER).to(tl.bfloat16)
    tl.store(new_residual + offset, total, inside)
    values = normalize(total, gains, EPS, H).to(tl.bfloat16)
    tl.store(normed + offset, values, inside)
    if codes is not None:
        blocks = tl.reshape(values.to(tl.float32), (PADDED // 16, 16))
        store_quantized(
            (blocks,), token, None, codes, scales, global_scales, unpacked, H, FP4_CORES
        )
