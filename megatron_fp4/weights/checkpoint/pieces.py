"""Map a rank's weights and optimizer state to ranges of layout-independent checkpoint tensors.

Ranks divide each weight along its first axis, and the distributed optimizer divides a rank's shard
into flat ranges. So a rank's optimizer state for a weight is one contiguous range of the flattened
weight, which it can write and read without communication. The vocabulary's padding depends on the
TP size and is always zero, so it is not stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_fp4.compat.torch_adam import adam_shards
from megatron_fp4.families.parameters import Parameter
from megatron_fp4.model.policy import Policy
from megatron_fp4.weights.shards import Shard, WeightSource, shards_of
from megatron_fp4_kernels.formats.nvfp4 import Quantized


@dataclass(frozen=True)
class Piece:
    """A contiguous range of rows of the checkpoint tensor `name`.

    data: the values, which may extend into the vocabulary's padding.
    first: the index of the piece's first row in the whole tensor.
    rows: the number of rows in the whole tensor.
    is_writer: true on exactly one of the ranks that hold the same piece.
    """

    name: str
    data: Tensor
    first: int
    rows: int
    is_writer: bool

    @property
    def unpadded(self) -> Tensor:
        return self.data.detach()[: max(self.rows - self.first, 0)]


def code_names(parameter: Parameter) -> list[str]:
    """Return the checkpoint keys of a parameter's NVFP4 codes, block scales and global scales."""
    return [f"nvfp4.{part}.{parameter.name}" for part in ("codes", "scales", "outer")]


def weight_pieces(policy: Policy) -> Iterator[Piece]:
    """Yield the weights that this rank writes, with any imported NVFP4 codes still in use.

    Of a policy with LoRA adapters, only their factors are written.
    """
    for shard in shards_of(policy):
        if shard.is_saved_here and (shard.parameter.name in policy.factors or not policy.factors):
            yield from _pieces(shard, shard.weight)
            if imported := shard.module.imported_codes():
                yield from _pieces(shard, imported)


def base_pieces(policy: Policy, base: WeightSource) -> Iterator[Piece]:
    """Yield this rank's part of a copy of `base`, the model under the policy's adapters."""
    for shard in shards_of(policy):
        if shard.is_saved_here and shard.parameter.name not in policy.factors:
            yield from _pieces(shard, base.read(shard.parameter, shard.rows))


def _pieces(shard: Shard, values: Tensor | Quantized) -> Iterator[Piece]:
    parameter = shard.parameter
    if isinstance(values, Tensor):
        tensors = {parameter.name: values}
    else:
        parts = (values.codes, values.scales.view(torch.uint8), values.global_scale)
        by_expert = (part.unflatten(0, (shard.module.shape[0], -1)) for part in parts)
        tensors = dict(zip(code_names(parameter), by_expert, strict=True))
    for name, data in tensors.items():
        yield Piece(name, data, shard.rows.start, parameter.shape[0], is_writer=True)


def optimizer_pieces(policy: Policy, optimizer: Any) -> Iterator[Piece]:
    """Yield this rank's flat ranges of the FP32 master weights and of Adam's moments."""
    shards = {shard.weight: shard for shard in shards_of(policy)}
    for weight, offset, state in adam_shards(optimizer):
        shard = shards[weight]
        parameter = shard.parameter
        first = shard.rows.start * parameter.row_size + offset
        for kind, data in state.items():
            name = f"optimizer.state.{kind}.{parameter.name}"
            yield Piece(name, data, first, parameter.size, is_writer=not shard.is_copy)
