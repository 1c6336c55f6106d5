"""The bytes of each number format, and the sizes of one rank's share of the model and the batch."""

from dataclasses import dataclass

from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.delta_net import DeltaNet
from megatron_fp4.families.parameters import Parameter, Sharding
from megatron_fp4_kernels.runtime.sizes import cdiv, round_up

GIB = 2**30
FP8 = 1
BF16 = 2
FP32 = 4
NVFP4 = 4.5 / 8
DTYPE_BYTES = {"bfloat16": BF16, "float32": FP32}

# Copies of constants whose own modules import torch. A test holds them equal.
VOCABULARY_CHUNK = 256
LOGITS_AT_ONCE, LOGIT_GRADIENTS_AT_ONCE = 1 << 27, 1 << 30
PAGE_TOKENS = 64
SEGMENT_TOKENS = 512
CACHE_SHARE = 0.8
DELTA_CHUNK, DELTA_BACKWARD_CHUNK = 16, 64


def most_drafts(architecture: Architecture, wanted: int) -> int:
    """A delta-net keeps two states, so a decode step may pass only one chunk edge."""
    return min(wanted, DELTA_CHUNK - 1) if architecture.has_delta_nets else wanted


def delta_state_bytes(mixer: DeltaNet, tp: int, drafts: int) -> int:
    """What one request keeps in one delta-net on a rank: two states, and its last rows."""
    states = 2 * FP32 * mixer.value_width * mixer.head_dim
    inputs = (mixer.taps + drafts) * BF16 * mixer.qkv_rows
    rows = (DELTA_CHUNK + drafts) * (BF16 * mixer.qkv_rows + 2 * FP32 * mixer.value_heads)
    return (states + inputs + rows) // tp


@dataclass(frozen=True)
class RankSizes:
    """One rank's share in a job of `ranks`, if every sequence is as long as the config allows."""

    architecture: Architecture
    config: Config
    ranks: int

    @property
    def tp(self) -> int:
        return self.config.parallel.tp

    @property
    def replicas(self) -> int:
        return self.ranks // (self.config.parallel.pp * self.tp)

    @property
    def expert_replicas(self) -> int:
        return self.ranks // (self.config.parallel.pp * self.config.parallel.ep)

    @property
    def vocabulary(self) -> int:
        """This rank's rows of the padded vocabulary."""
        return round_up(self.architecture.vocab_size, VOCABULARY_CHUNK * self.tp) // self.tp

    @property
    def query_width(self) -> int:
        return self.architecture.heads // self.tp * self.architecture.head_dim

    @property
    def kv_heads(self) -> int:
        return max(self.architecture.kv_heads // self.tp, 1)

    @property
    def kv_width(self) -> int:
        """A token's keys and values in one layer."""
        return 2 * self.kv_heads * self.architecture.head_dim

    def elements(self, parameter: Parameter) -> int:
        """How much of `parameter` is on this rank."""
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
        """A step's responses, over all replicas."""
        return self.config.rollout.prompts_per_step * self.config.rollout.group_size

    @property
    def requests(self) -> int:
        """The responses that a replica decodes at a time."""
        rollout = self.config.rollout
        own = cdiv(self.responses, self.replicas)
        return round_up(min(own, rollout.max_requests, rollout.max_batch_tokens), self.tp)

    @property
    def pages_per_request(self) -> int:
        """A request's pages of the KV cache. One more than its tokens need takes its drafts."""
        return cdiv(self.sequence_tokens, PAGE_TOKENS) + 1
