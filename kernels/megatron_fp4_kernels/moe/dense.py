"""A dense MLP as a single expert that gets every token. Its routing is constant, and cached."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..runtime.sizes import cdiv, next_power_of_2
from ..runtime.tiles import rows_per_tile
from .grouping import Grouping
from .swiglu import swiglu, swiglu_backward


def dense_routes(tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return routing weights of 1 (FP32) and expert ids of 0 (int32), both [tokens, 1]."""
    _, weights, ids = _constants(next_power_of_2(tokens), device)
    return weights[:tokens], ids[:tokens]


@functools.cache  # CUDA graphs hold these addresses, so no entry may be dropped.
@torch.inference_mode(False)  # A rollout may fill the cache, and autograd saves these later.
def dense_grouping(tokens: int, device: torch.device) -> Grouping:
    """Return what `group_by_expert` would give for `dense_routes`, without sorting."""
    index = _constants(next_power_of_2(tokens), device)[0][:tokens]
    tile_rows = rows_per_tile(tokens, 1)
    first = index[::tile_rows]
    heights = (tokens - first).clamp(max=tile_rows)
    in_use = torch.full_like(first, cdiv(tokens, tile_rows))
    tiles = torch.stack((torch.zeros_like(first), first, heights, in_use), 1)
    offsets = torch.arange(2, dtype=torch.int32, device=device) * tokens
    return Grouping(offsets, index[:, None], index, index, tiles, tile_rows)


@functools.cache
@torch.inference_mode(False)
def _constants(length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    index = torch.arange(length, dtype=torch.int32, device=device)
    return index, torch.ones(length, 1, device=device), index.new_zeros(length, 1)


def dense_swiglu(gate_up: Tensor) -> Tensor:
    """Differentiable `swiglu` of `gate_up` [rows, 2 * I] BF16, for an MLP of plain linears."""
    return _DenseSwiGLU.apply(gate_up)


class _DenseSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        weights, _ = dense_routes(len(grad), grad.device)
        grouping = dense_grouping(len(grad), grad.device)
        gradients = swiglu_backward(grad.contiguous(), gate_up, None, weights, grouping)
        return gradients.gate_up.bfloat16()
