"""The operators of `naive-nvfp4`, the control recipe whose sampler and learner disagree.

They are stock PyTorch operators, and they use one global activation scale for a whole batch. So a
token's result depends on the other tokens in its batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_fp4_kernels.attention import PagedCache, Sequences
from megatron_fp4_kernels.attention.reference import attention_reference
from megatron_fp4_kernels.formats.nvfp4 import Quantized, global_scale_for
from megatron_fp4_kernels.formats.quantize import quantize
from megatron_fp4_kernels.moe.grouping import Grouping


def linear(x: Tensor, weight: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return F.linear(x.to(dtype), weight.to(dtype))


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    return F.rms_norm(x, weight.shape, weight + 1 if zero_centered else weight, eps), x


def attention(qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache | None) -> Tensor:
    def core(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale)

    return attention_reference(qkv, sequences, scale, cache, core)


def quantize_as_one_tensor(x: Tensor) -> Quantized:
    """Quantise `x` [rows, K] BF16 with one global scale for all rows."""
    amax = x.abs().amax() if len(x) else x.new_zeros(())
    return quantize(x, global_scale_for(amax).repeat(len(x)))


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def swiglu_as_one_tensor(gate_up: Tensor, grouping: Grouping) -> Quantized:
    """Apply SwiGLU and `quantize_as_one_tensor`. Unused rows are zeroed first."""
    is_real = torch.arange(len(gate_up), device=gate_up.device) < grouping.offsets[-1]
    return quantize_as_one_tensor(torch.where(is_real[:, None], swiglu(gate_up), 0))
