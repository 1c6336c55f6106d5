"""The experts' self-check cases: the quantiser, dispatch messages, GEMMs, SwiGLU and combine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..formats.fp8 import Fp8Rows, to_fp8
from ..formats.nvfp4 import BLOCK, Quantized
from ..formats.quantize import dequantize, quantize, unpack
from ..gemm.grouped import Weights, empty_weights, grouped_gemm, input_gradient, weight_gradient
from ..moe.combine import combine
from ..moe.exact_messages import pack_routed, plan_routes
from ..moe.grouping import group_by_expert, scatter_rows
from ..moe.messages import unpack_tokens
from ..moe.padded_messages import pack_tokens
from ..moe.swiglu import swiglu_backward, swiglu_quantized
from ..runtime.kernel_path import KernelPath, kernel_path
from .cases import Backward, Case, Forward, Inputs

_EXPERTS = 4


def order_sensitive(x: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Adjust `x` [rows, K] and `matrices` [..., N, K] so that their product shows its sum's order.

    Rounding to BF16 hides most changes of order, and sums of NVFP4 products are often exact. So the
    blocks get very different magnitudes, and every other output cancels to zero, which leaves only
    its rounding error.
    """
    half = x.shape[1] // (2 * BLOCK) * BLOCK
    block = torch.arange(x.shape[1], device=x.device) // BLOCK
    x, matrices = ((part * 0.5 ** (block * 5 % 12)).to(part.dtype) for part in (x, matrices))
    x[:, half : 2 * half] = x[:, :half]
    matrices[..., ::2, half : 2 * half] = -matrices[..., ::2, :half]
    matrices[..., ::2, 2 * half :] = 0
    return x, matrices


def expert_cases(hidden: int, width: int, inputs: Inputs) -> Iterator[Case]:
    rows, device, randn = inputs.rows, inputs.device, inputs.randn
    x = randn(rows, hidden)
    tokens, matrices = order_sensitive(x, randn(_EXPERTS, 2 * width, hidden))
    gate_up = randn(rows, 2 * width)
    activation, activation_grad = randn(2, rows, width)
    route_weights = randn(rows, 2).float()
    index = torch.arange(rows, device=device)
    # The experts get 8, 4, 3 and 1 of every 16 rows, so that the GEMMs meet tiles of every height.
    ids = torch.bucketize(index[:, None] % 16, index.new_tensor((7, 11, 14)), out_int32=True)
    positions = torch.stack((index, index // 2), 1).int()

    @functools.cache
    def packed(_: KernelPath, fp4_rows: bool) -> Weights:
        weights = empty_weights((_EXPERTS, 2 * width, hidden), device, fp4_rows)
        weights.quantize_from(matrices)
        return weights

    def gemm(fp4_weights: bool, fp4_rows: bool, count: int, is_short: bool = False) -> Tensor:
        weights = packed(kernel_path(device), fp4_rows) if fp4_weights else matrices
        operand = quantize(tokens[:count]) if fp4_rows else tokens[:count]
        # Partial batches take a decode step's short tiles, and the full batch takes tall ones.
        expected_rows = 1 if is_short and count < rows else None
        grouping = group_by_expert(ids[:count], _EXPERTS, expected_rows=expected_rows)
        return grouped_gemm(operand, weights, grouping, gather=True)[grouping.positions]

    def down_gemm(count: int) -> Tensor:
        """Run a GEMM as `down` runs: after another GEMM, and with its output rows scattered."""
        targets = (count - 1 - index[:count]).int()
        grouping = group_by_expert(ids[:count], _EXPERTS, targets=targets[:, None])
        ordered, weights = tokens[grouping.tokens], packed(kernel_path(device), True)
        grouped_gemm(quantize(tokens[:count]), weights, grouping, gather=True)
        out = grouped_gemm(quantize(ordered), weights, grouping, scatter=True, follows_gemm=True)
        return out[targets]

    def gemm_input_gradient(fp8: bool) -> list[Tensor]:
        grad, weights = to_fp8(gate_up) if fp8 else gate_up, packed(kernel_path(device), True)
        grouping = group_by_expert(ids, _EXPERTS)
        return [input_gradient(grad, weights, grouping, gather=on) for on in (False, True)]

    def gemm_weight_gradient[Operand: (Tensor, Fp8Rows)](
        rounded: Callable[[Tensor], Operand],
    ) -> Sequence[Tensor]:
        sums, grouping = x.new_zeros(2, *matrices.shape).float(), group_by_expert(ids, _EXPERTS)
        weight_gradient(sums[0], rounded(gate_up), rounded(x), grouping, gather_x=False)
        weight_gradient(sums[1], rounded(gate_up), rounded(x), grouping, gather_x=True)
        return sums.unbind()

    def activation_backward() -> list[Tensor]:
        weights, grouping = route_weights[:, :1].contiguous(), group_by_expert(ids, _EXPERTS)
        grads = swiglu_backward(activation_grad, gate_up, quantize(activation), weights, grouping)
        return [grads.gate_up.bfloat16(), grads.weights, grads.weighted_hidden.bfloat16()]

    yield Forward("quantiser", lambda n: dequantize(quantize(x[:n])), rows)
    yield Forward("NVFP4 messages", lambda n: _dispatch_and_return(quantize(x[:n]), ids[:n]), rows)
    yield Forward("BF16 messages", lambda n: _dispatch_and_return(x[:n], ids[:n]), rows)
    yield Forward("W4A4 expert GEMM", partial(gemm, True, True), rows)
    yield Forward("W4A4 expert GEMM for decode", partial(gemm, True, True, is_short=True), rows)
    yield Forward("W4A16 expert GEMM", partial(gemm, True, False), rows)
    yield Forward("BF16 expert GEMM", partial(gemm, False, False), rows)
    yield Forward("expert GEMM after another", down_gemm, rows)
    yield Backward("experts' input gradient", partial(gemm_input_gradient, False))
    yield Backward("experts' FP8 input gradient", partial(gemm_input_gradient, True))
    yield Backward("experts' weight gradient", lambda: gemm_weight_gradient(torch.clone))
    yield Backward("experts' FP8 weight gradient", lambda: gemm_weight_gradient(to_fp8))
    yield Forward("SwiGLU", lambda n: dequantize(swiglu_quantized(gate_up[:n])), rows)
    yield Backward("SwiGLU's backward", activation_backward)
    yield Forward("combine", lambda n: combine(x, positions[:n], route_weights[:n]), rows)


def _dispatch_and_return(sent: Tensor | Quantized, ids: Tensor) -> Tensor:
    """Send each token to a single rank and back, through the padded and the exact exchange."""
    routes = plan_routes(ids, _EXPERTS, 1)
    exact = pack_routed(sent, ids, _EXPERTS, routes)
    padded = pack_tokens(sent, ids, _EXPERTS, len(ids), ids.new_zeros(1))
    results = []
    for messages, returned in (padded, (exact.messages, exact.returned_index)):
        arrived, local_ids, targets = unpack_tokens(
            messages, sent, 1, range(_EXPERTS), routes.counts
        )
        if isinstance(arrived, Quantized):
            arrived = unpack(arrived) + dequantize(arrived)
        grouping = group_by_expert(local_ids, _EXPERTS, targets=targets)
        results.append(scatter_rows(arrived[grouping.tokens], grouping)[returned])
    return torch.cat(results, 1)
