"""The sampler's counters."""

from dataclasses import dataclass


@dataclass
class SamplerCounts:
    """What one rollout did on this rank.

    sampled_tokens: all of them, those of aborted requests included.
    discarded_tokens: those of requests that a selection turned out not to need.
    prefix_tokens: the input tokens that the prefix cache served, so that no prefill computed them.
    decode_steps: summed over the sequences. With drafts, `decoded_tokens` is larger.
    learned_hits, ngram_hits: under the learned drafter, the `decode_steps` in which its first guess
        was right, and those in which the n-grams' was.
    overflows: the multi-step decodes in which the experts' combine ran out of capacity.
    stolen_requests: those that this replica took from another's queue.
    switch_seconds: the time to gather the experts and allocate the KV cache, and to free both.
    """

    finished_requests: int = 0
    sampled_tokens: int = 0
    discarded_tokens: int = 0
    prefilled_tokens: int = 0
    prefix_tokens: int = 0
    evictions: int = 0
    graph_replays: int = 0
    decode_steps: int = 0
    decoded_tokens: int = 0
    learned_hits: int = 0
    ngram_hits: int = 0
    overflows: int = 0
    stolen_requests: int = 0
    switch_seconds: float = 0.0
