"""List the shard of each parameter that this rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from megatron_fp4.families.parameters import Parameter, Sharding
from megatron_fp4.model.policy import Policy
from megatron_fp4.model.weight_modules import WeightModule
from megatron_fp4_kernels.formats.nvfp4 import Quantized


class WeightSource(Protocol):
    """A source of shards' values, such as random weights, a Hugging Face folder or a checkpoint."""

    def read(self, parameter: Parameter, rows: slice) -> Tensor | Quantized:
        """Read `rows` of the whole `parameter`, without those in the vocabulary's padding.

        Experts that are stored in NVFP4 are returned in NVFP4, as [experts * N, K].
        """


@dataclass(frozen=True)
class Shard:
    """This rank's shard of `parameter`. Its `rows` may extend into the vocabulary's padding.

    is_copy: whether a lower TP rank, or the first pipeline stage, holds the same values.
    replica: this rank's index among the data-parallel ranks that hold the same values.
    """

    parameter: Parameter
    module: WeightModule
    is_copy: bool
    replica: int

    @property
    def weight(self) -> Tensor:
        return self.module.weight

    @property
    def is_saved_here(self) -> bool:
        """Whether this is the one rank, among those that hold these values, that writes them."""
        return self.replica == 0 and not self.is_copy

    @property
    def rows(self) -> slice:
        return self.module.rows


def shards_of(policy: Policy) -> Iterator[Shard]:
    groups, architecture = policy.pg_collection, policy.architecture
    table = policy.parameter_table
    for name, module in policy.named_weights():
        parameter = table[name]
        is_tied_head = parameter is architecture.embedding and not policy.pre_process
        is_copy = is_tied_head or (
            parameter.sharding is Sharding.REPLICATED and groups.tp.rank() > 0
        )
        replicas = groups.expt_dp if parameter.sharding is Sharding.EXPERT else groups.dp
        yield Shard(parameter, module, is_copy, replicas.rank())
