"""The sampler's input, a `Request`, and its output, a `Rollout`, which the learner trains on."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

TokenIds = NDArray[np.int32]
Floats = NDArray[np.float32]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """Asks the sampler for one turn.

    seed: determines the sampling noise, whichever rank or batch serves the request.
    max_new_tokens: a limit for this turn, if it is lower than the sampler's own.
    earlier_ids: in an episode, the tokens between the prompt and this turn. They count towards the
        sampler's `max_new_tokens`.
    stop: strings that end this turn, besides those of `rollout.stop`.
    slot: tells apart the turns that one episode has in the sampler at once. It changes no token.
    """

    prompt_ids: list[int]
    seed: int
    max_new_tokens: int | None = None
    earlier_ids: list[int] = field(default_factory=list)
    stop: tuple[str, ...] = ()
    slot: int = field(default=0, repr=False)

    @property
    def input_ids(self) -> list[int]:
        """All the tokens before this turn."""
        return self.prompt_ids + self.earlier_ids


class Rollout:
    """A prompt and its response, which in an episode includes the messages between turns.

    prompt_ids, response_ids: [tokens] int32. The response includes its stop token.
    response_mask: [response tokens] bool, true where the model sampled the token. Only those
        tokens have a log-prob and are learned from. By default all are.
    logprobs: [response tokens] FP32, the sampler's, and 0 where the mask is false. It is empty
        for text that was not sampled here, such as `sft`'s.
    """

    def __init__(
        self,
        prompt_ids: ArrayLike,
        response_ids: ArrayLike,
        logprobs: ArrayLike = (),
        finish_reason: FinishReason = "stop",
        response_mask: ArrayLike = True,
    ) -> None:
        self.prompt_ids: TokenIds = np.asarray(prompt_ids, np.int32)
        self.response_ids: TokenIds = np.asarray(response_ids, np.int32)
        # `align` may pass another engine's float64 log-probs. Rounding them could hide a gap.
        self.logprobs: Floats = np.asarray(logprobs, getattr(logprobs, "dtype", np.float32))
        self.finish_reason = finish_reason
        self.response_mask = np.broadcast_to(
            np.asarray(response_mask, bool), self.response_ids.shape
        )

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def sampled_tokens(self) -> int:
        return int(np.count_nonzero(self.response_mask))

    @property
    def input_length(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids) - 1

    @property
    def input_ids(self) -> TokenIds:
        """The tokens that a forward reads: all but the last, which is only ever a target."""
        return np.concatenate((self.prompt_ids, self.response_ids[:-1]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rollout) and all(
            np.array_equal(value, getattr(other, name)) for name, value in vars(self).items()
        )

    def __repr__(self) -> str:
        return f"Rollout({vars(self)})"
