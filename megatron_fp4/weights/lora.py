"""The values of a LoRA model: its new factors, its base, and their merged sum."""

import torch
from torch import Tensor

from megatron_fp4.families.lora import factors_of
from megatron_fp4.families.parameters import Parameter, Sharding
from megatron_fp4.parallel import world
from megatron_fp4.seeds import derive_seed
from megatron_fp4.weights.checkpoint.lora import LoraRecord
from megatron_fp4.weights.shards import WeightSource
from megatron_fp4.weights.spread import spread_in_cells
from megatron_fp4_kernels.formats.nvfp4 import Quantized
from megatron_fp4_kernels.formats.quantize import dequantize
from megatron_fp4_kernels.gemm.low_rank import merge_factors


class NewFactors:
    """Starts the factors as PEFT does: `a` is uniform within 1 / sqrt(K), and `b` is zero."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def read(self, parameter: Parameter, rows: slice) -> Tensor:
        values = torch.zeros(parameter.shape)
        if parameter.name.endswith(".a.weight"):
            bound = parameter.shape[-1] ** -0.5
            generator = torch.Generator().manual_seed(derive_seed(self.seed, parameter.name))
            values.uniform_(-bound, bound, generator=generator)
        return values[rows].bfloat16()


class MergedWeights:
    """Reads a LoRA checkpoint as the whole weights that its run computed with."""

    def __init__(self, record: LoraRecord, base: WeightSource, factors: WeightSource) -> None:
        self.record = record
        self.base = base
        self.factors = factors

    def read(self, parameter: Parameter, rows: slice) -> Tensor | Quantized:
        record, stored = self.record, self.base.read(parameter, rows)
        if not (record.is_trained and parameter.name in record.targets):
            return stored
        weight = base_values(record, parameter, rows, stored)
        a, b = (self._factor(factor, rows) for factor in factors_of(parameter, record.rank))
        merge_factors(weight, a, b, record.scale)
        return weight

    def _factor(self, factor: Parameter, rows: slice) -> Tensor:
        is_shared = factor.sharding is Sharding.REPLICATED
        values = self.factors.read(factor, slice(None) if is_shared else rows)
        assert isinstance(values, Tensor)
        return values.to(world.device())


def is_spread(record: LoraRecord, parameter: Parameter, stored: Tensor | Quantized) -> bool:
    return isinstance(stored, Quantized) and parameter.name in record.packed


def base_values(
    record: LoraRecord, parameter: Parameter, rows: slice, stored: Tensor | Quantized
) -> Tensor:
    """Return what the factors are added to, given the base's `stored` rows: a new BF16 tensor."""
    if isinstance(stored, Tensor):
        return stored.to(world.device(), torch.bfloat16, copy=True)
    parts = (stored.codes, stored.scales, stored.global_scale)
    on_device = Quantized(*(part.to(world.device()) for part in parts))
    weight = dequantize(on_device).view(-1, *parameter.shape[1:])
    if is_spread(record, parameter, stored):
        spread_in_cells(weight, on_device, parameter.name, rows.start, record.seed)
    return weight
