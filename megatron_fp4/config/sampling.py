"""The `rollout` and `eval` sections: how responses are sampled."""

from typing import Self

from pydantic import field_validator, model_validator

from megatron_fp4.config.section import (
    Count,
    CountOrZero,
    NonNegative,
    Positive,
    Section,
    Strings,
    TopP,
)


class SamplingConfig(Section):
    """The keys that `rollout` and `eval` share."""

    max_new_tokens: Count = 256
    """The most tokens in a response. In an episode, all turns and tool outputs count."""
    temperature: NonNegative = 1.0
    """0 is greedy, with log-probs at temperature 1. Training rollouts need more than 0."""
    top_p: TopP = 1.0
    """Top-p (nucleus) sampling. Training rollouts need 1."""
    top_k: CountOrZero = 0
    """Top-k sampling; 0 turns it off. Training rollouts need 0."""

    @field_validator("top_k", mode="before")
    @classmethod
    def _read_minus_one_as_off(cls, top_k: object) -> object:
        """vLLM, SGLang, verl and slime all turn top-k off with -1."""
        return 0 if top_k in (-1, "-1") else top_k


class RolloutConfig(SamplingConfig):
    prompts_per_step: Count = 8
    """Prompts in each training step, summed over all ranks."""
    group_size: Count = 8
    """Responses sampled for each prompt. They form one GRPO group."""
    stop: Strings = []
    """Strings that end a turn, in evaluation too. The token that completes one is kept."""
    ignore_eos: bool = False
    """Do not stop at EOS, but only at `max_new_tokens` or a stop string."""
    max_requests: Count = 256
    """The largest decode batch of one data-parallel rank."""
    max_batch_tokens: Count = 8192
    """The most tokens in one sampler step. Longer prompts are prefilled in chunks."""
    kv_cache_gb: Positive | None = None
    """GiB of KV cache on each rank. Default: what the requests need, within free memory."""
    prefix_cache: bool = True
    """Prefix caching: a group's responses share the full KV pages of their prompt."""
    cuda_graphs: bool = True
    """Replay decode steps from CUDA graphs."""
    ep: Count | None = None
    """The sampler's EP size. At 1, each rank holds every expert. Default: chosen to fit memory."""
    draft_tokens: CountOrZero = 3
    """The most draft tokens in a step of speculative decoding; 0 is off. Results do not change."""
    drafter: str = "ngram"
    """The [drafter](drafter.md): `ngram`, `learned`, or an EAGLE-3 model's folder or hub name."""
    drafter_tokens: Count = 131072
    """About the most tokens of each replica that a learned drafter trains on in a step."""
    episode: str | None = None
    """`file.py:name` of an async function that runs a multi-turn [episode](agents.md)."""
    tools: Strings = []
    """`file.py:name` of each function that the model may call, or of a list of them."""
    environment: str | None = None
    """`file.py:name` of a class with `reset`, whose other public methods are tools, as in TRL."""
    max_turns: Count = 32
    """The most assistant turns in an episode."""
    max_tool_tokens: Count = 2048
    """A tool's output is cut to this many tokens."""
    tool_timeout_s: Positive = 120.0
    """Seconds allowed for one tool call. After that, the model gets an error message."""
    episode_timeout_s: Positive = 600.0
    """Seconds allowed for an episode's code between two turns, not counting its tool calls."""

    @property
    def has_episodes(self) -> bool:
        """Whether a response is a multi-turn episode that runs the user's code."""
        return bool(self.episode or self.tools or self.environment)

    @field_validator("stop")
    @classmethod
    def _check_stop_strings(cls, strings: list[str]) -> list[str]:
        if "" in strings:
            raise ValueError("a stop string is empty; for none, write []")
        return strings

    @model_validator(mode="after")
    def _check_one_kind_of_episode(self) -> Self:
        if self.episode and self.environment:
            raise ValueError("set either rollout.episode or rollout.environment")
        return self


class EvalConfig(SamplingConfig):
    max_new_tokens: Count = 256
    """The most tokens in a response. Unless it is set, it follows `rollout.max_new_tokens`."""
    every: CountOrZero = 0
    """Evaluate `data.eval` every N training steps and at the end; 0 means at the end only."""
    at_start: bool = True
    """Also evaluate before the first training step, and log the result as step 0."""
    samples: Count = 1
    """Responses sampled for each prompt: the k of avg@k and pass@k."""
    max_prompts: Count | None = None
    """Use only the first N prompts of each set."""
