"""Predict how much of the KV cache a set of sequences will need.

Megatron's engine would admit a sequence as soon as its prompt fits, and evict it once all have
grown. The scheduler admits one only if the cache is likely to hold it to its end.
"""

from collections import deque

import numpy as np

from megatron_fp4.families.cache_layout import PAGE_TOKENS
from megatron_fp4.sampler.sequence import Sequence

_REMEMBERED_RESPONSES = 2048
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Admission:
    """Predicts each response's length from those of earlier responses, or else from its limit.

    With `shares_prefixes`, the sequences of a group share their prompt's full pages.
    """

    def __init__(self, shares_prefixes: bool) -> None:
        self.shares_prefixes = shares_prefixes
        self._lengths: deque[float] = deque(maxlen=_REMEMBERED_RESPONSES)

    def record(self, length: int, is_truncated: bool) -> None:
        """Remember a finished response. A truncated one might have gone on to any length."""
        self._lengths.append(np.inf if is_truncated else length)

    def peak_pages(self, sequences: list[Sequence]) -> int:
        """Return the most pages that `sequences` will hold at once, if all grow at one pace."""
        sizes = [(seq.length, seq.sampled_tokens, seq.max_length) for seq in sequences]
        lengths, sampled, max_lengths = np.array(sizes).T
        remaining = np.minimum(self._predict_lengths(sampled) - sampled, max_lengths - lengths)
        prompt_pages = np.array([len(seq.request.prompt_ids) for seq in sequences]) // PAGE_TOKENS
        order = np.argsort(-remaining)
        own_tokens = (lengths - prompt_pages * PAGE_TOKENS)[order]
        # When a sequence ends, all those before it in `order` still run, each with a partial page.
        running = np.arange(1, len(sequences) + 1)
        peak = (own_tokens.cumsum() + running * (remaining[order] + PAGE_TOKENS - 1)).max()
        owners = (seq.group if self.shares_prefixes else seq.key for seq in sequences)
        return int(peak // PAGE_TOKENS + sum(dict(zip(owners, prompt_pages, strict=True)).values()))

    def _predict_lengths(self, sampled: np.ndarray) -> np.ndarray:
        """Give each response one of the earlier lengths that exceed its own, evenly spread."""
        lengths = np.append(np.sort(self._lengths), np.inf)
        first = np.searchsorted(lengths, sampled, side="right")
        quantiles = np.arange(1, len(sampled) + 1) * _GOLDEN_RATIO % 1
        return lengths[first + (quantiles * (len(lengths) - 1 - first)).astype(int)]
