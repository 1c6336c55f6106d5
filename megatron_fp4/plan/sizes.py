"""The sizes of one rank's shard of the model and of the batch."""

from dataclasses import dataclass

from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.cache_layout import PAGE_TOKENS
from megatron_fp4.families.parameters import Parameter, Sharding
from megatron_fp4_kernels.runtime.sizes import (
    VOCABULARY_CHUNK,
    cdiv,
    round_up,
)

GIB = 2**30


@dataclass(frozen=True)
class RankSizes:
    """One rank's sizes in a job of `ranks`, if every sequence is as long as the config allows."""

    architecture: Architecture
    config: Config
    ranks: int

    @property
    def tp(self) -> int:
        return self.config.parallel.tp

    @property
    def replicas(self) -> int:
        """The data-parallel size of the parameters outside the experts."""
        return self.ranks // (self.config.parallel.pp * self.tp)

    @property
    def expert_replicas(self) -> int:
        """The number of ranks that hold each expert."""
        return self.ranks // (self.config.parallel.pp * self.config.parallel.ep)

    @property
    def vocabulary(self) -> int:
        """This rank's rows of the padded vocabulary."""
        return round_up(self.architecture.vocab_size, VOCABULARY_CHUNK * self.tp) // self.tp

    def elements(self, parameter: Parameter) -> int:
        """Return the number of `parameter`'s elements that this rank holds."""
        match parameter.sharding:
            case Sharding.REPLICATED:
                return parameter.size
            case Sharding.TENSOR:
                return parameter.size // self.tp
            case Sharding.VOCABULARY:
                return self.vocabulary * parameter.row_size
            case Sharding.EXPERT:
                return parameter.size // self.config.parallel.ep

    @property
    def prompt_tokens(self) -> int:
        return min(self.config.data.max_prompt_tokens, self.architecture.max_positions)

    @property
    def sequence_tokens(self) -> int:
        longest = self.prompt_tokens + self.config.rollout.max_new_tokens
        return min(longest, self.architecture.max_positions)

    @property
    def responses(self) -> int:
        """The number of responses in a training step, over all replicas."""
        return self.config.rollout.prompts_per_step * self.config.rollout.group_size

    @property
    def requests(self) -> int:
        """The largest decode batch of a replica. Dynamic sampling may start further groups."""
        rollout, rounds = self.config.rollout, 1 + self.config.algorithm.resample_rounds
        own = cdiv(rounds * self.responses, self.replicas)
        return round_up(min(own, rollout.max_requests, rollout.max_batch_tokens), self.tp)

    @property
    def pages_per_request(self) -> int:
        """The KV pages of a full-length sequence, with one extra page for its draft tokens."""
        return cdiv(self.sequence_tokens, PAGE_TOKENS) + 1
