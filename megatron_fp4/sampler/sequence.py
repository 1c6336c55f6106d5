"""The sampler's one record of a request."""

import numpy as np
from numpy.typing import NDArray

from megatron_fp4.rollouts.record import FinishReason, Request, Rollout
from megatron_fp4.sampler.stop_strings import StopStrings

Integers = NDArray[np.int64]


class Sequence:
    """A request, from `Sampler.submit` until it finishes or is aborted.

    key: the caller's name for the request.
    token_ids: the request's input, and then the tokens sampled so far.
    logprobs: one for each sampled token.
    max_length: the length of `token_ids` at which the response is cut off.
    group: equal for all sequences that have the same prompt.
    state_slot: its row of the delta-nets' state cache, while it is admitted.
    finish_reason: None until it finishes.
    """

    def __init__(
        self,
        key: int,
        request: Request,
        max_new_tokens: int,
        stop_strings: StopStrings | None = None,
    ) -> None:
        self.key = key
        self.request = request
        self.token_ids = request.input_ids
        self.logprobs: list[float] = []
        self.max_length = len(self.token_ids) + max_new_tokens
        self.group = hash(tuple(request.prompt_ids))
        self.state_slot = -1
        self.finish_reason: FinishReason | None = None
        self._stop_strings = stop_strings

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def sampled_tokens(self) -> int:
        return len(self.logprobs)

    def last_tokens(self, count: int) -> list[int]:
        """Return the last `count` tokens, padded on the left with -1."""
        return [-1] * (count - self.length) + self.token_ids[-count:]

    def append(self, tokens: list[int], logprobs: list[float], stop_ids: tuple[int, ...]) -> None:
        """Add sampled tokens, of which only the last may be a stop token.

        The device does not know the stop strings, so any tokens that follow one are dropped here.
        """
        kept = self._stop_strings.find(tokens) if self._stop_strings else None
        if kept:
            tokens, logprobs = tokens[:kept], logprobs[:kept]
        self.token_ids += tokens
        self.logprobs += logprobs
        if kept or tokens[-1] in stop_ids:
            self.finish_reason = "stop"
        elif self.length >= self.max_length:
            self.finish_reason = "length"

    def to_rollout(self) -> Rollout:
        assert self.finish_reason is not None
        start = self.length - self.sampled_tokens
        ids = self.token_ids
        return Rollout(ids[:start], ids[start:], self.logprobs, self.finish_reason)
