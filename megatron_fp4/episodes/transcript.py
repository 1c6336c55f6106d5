"""The tokens of one sequence of an episode: a prompt, then each turn's context and sampled tokens.

    prompt | sampled 1 | context 2 | sampled 2 | context 3 | sampled 3

A turn's context is the messages that were added since the last turn, in the chat template's
tokens, and is masked out of the loss. Sampled ids are kept as they are and never tokenised again.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from megatron_fp4.chat import TurnTemplate
from megatron_fp4.chat.turns import MAX_CHARS_PER_TOKEN
from megatron_fp4.data import EMPTY_PROMPT, Prompt
from megatron_fp4.episodes.chat import assistant_message
from megatron_fp4.episodes.messages import Message, Reply, TurnRequest
from megatron_fp4.errors import UserError
from megatron_fp4.rollouts.record import FinishReason, Request, Rollout

# If a tool's output would have to be truncated to fewer tokens than this, the turn is refused.
_MIN_TOOL_TOKENS = 8


class LimitError(Exception):
    """No turns or tokens are left for a turn. The message names the limit."""


class OverlongPromptError(UserError):
    """A sequence's prompt has too many tokens."""


@dataclass(frozen=True)
class Limits:
    """The maximum sizes of an episode. All but `turns` apply to each sequence by itself.

    response_tokens: everything after the prompt, sampled or not.
    tool_tokens: one tool output.
    positions: the prompt and the response together.
    """

    turns: int
    prompt_tokens: int
    response_tokens: int
    tool_tokens: int
    positions: int


@dataclass
class Turn:
    """One assistant turn with its context. The last three fields are set once it is sampled.

    id: that of the worker's request. `request` is a copy of it without the uncut messages.
    messages: the request's new messages as the model reads them, with tool outputs truncated.
    context_ids: their tokens. This is empty for the first turn, whose messages join the prompt.
    logprobs: [sampled tokens] FP32, from the sampler.
    """

    id: bytes
    request: TurnRequest
    messages: list[Message]
    context_ids: list[int]
    sampled_ids: list[int] = field(default_factory=list)
    logprobs: np.ndarray = field(init=False)
    reply: Reply = field(init=False)


@dataclass(frozen=True)
class Transcript:
    """A prompt and the `turns` that follow it. Transcripts that branch share their earlier turns.

    With no turns, `prompt` is the row's own.
    """

    prompt: Prompt
    template: TurnTemplate
    limits: Limits
    turns: tuple[Turn, ...] = ()

    @property
    def response_ids(self) -> list[int]:
        return [id_ for turn in self.turns for id_ in (*turn.context_ids, *turn.sampled_ids)]

    @property
    def length(self) -> int:
        """The number of `response_ids`."""
        return sum(len(turn.context_ids) + len(turn.sampled_ids) for turn in self.turns)

    @property
    def tokens_left(self) -> int:
        limit = min(self.limits.response_tokens, self.limits.positions - len(self.prompt.ids))
        return limit - self.length

    @property
    def ran_out(self) -> bool:
        """Whether a limit of the sequence, and not the turn's `max_tokens`, cut the last turn."""
        return not self.tokens_left and self.turns[-1].reply.finish_reason == "length"

    def extended(self, request: TurnRequest) -> Self:
        """Return a transcript with one more turn, whose context is tokenised.

        Raise `LimitError` if no tokens are left for a reply, and `UserError` if the chat template
        cannot take the messages.
        """
        if self.turns:
            prompt, (messages, ids) = self.prompt, self._context(request.new_messages)
        elif request.api:
            prompt = self._own_prompt(request.new_messages, request.api.template_args)
            messages, ids = [], []
        else:
            messages, ids = self._checked(request.new_messages), []
            prompt = self._extended_prompt(request.prompt_suffix, messages)
        turn = Turn(request.id, replace(request, new_messages=[]), messages, ids)
        return replace(self, prompt=prompt, turns=(*self.turns, turn))

    def sampler_request(self, slot: int) -> Request:
        """Return the request for the last turn, which is not yet sampled."""
        turn = self.turns[-1].request
        return Request(
            self.prompt.ids, turn.seed, turn.max_tokens, self.response_ids, turn.stop, slot
        )

    def truncate_tool_outputs(
        self, messages: list[Message], tokens: int | None = None
    ) -> list[Message]:
        """Return `messages` with each tool output cut to `tokens`, or else to the usual limit."""
        tokens = tokens or self.limits.tool_tokens
        truncate = self.template.truncate
        return [
            m | {"content": truncate(m["content"], tokens)} if m["role"] == "tool" else m
            for m in messages
        ]

    def messages(self, of_reply: Callable[[Reply], Message] = assistant_message) -> list[Message]:
        """Return the messages that follow the prompt's own, up to and including the last reply."""
        return [m for turn in self.turns for m in (*turn.messages, of_reply(turn.reply))]

    def rollout(self, reason: FinishReason, masked: Container[bytes]) -> Rollout:
        """Join the turns into one rollout. Those whose ids are `masked` serve only as context."""
        mask, logprobs = np.zeros(self.length, bool), np.zeros(self.length, np.float32)
        end = 0
        for turn in self.turns:
            start = end + len(turn.context_ids)
            end = start + len(turn.sampled_ids)
            if turn.id not in masked:
                mask[start:end], logprobs[start:end] = True, turn.logprobs
        return Rollout(self.prompt.ids, self.response_ids, logprobs, reason, mask)

    def _checked(self, added: list[Message]) -> list[Message]:
        """Cut the tool outputs among the `added` messages, and refuse a role that would be lost."""
        messages = self.truncate_tool_outputs(added)
        if messages:
            arguments = self.prompt.template_args
            self.template.check_roles(messages, arguments, after_reply=bool(self.turns))
        return messages

    def _context(self, added: list[Message]) -> tuple[list[Message], list[int]]:
        """Return the `added` messages as the model reads them after the last turn, and the ids."""
        left = self.tokens_left
        if _fewest_tokens(added) >= left:
            raise self._limit_error()
        messages = self._checked(added)
        ids = self._context_ids(messages)
        outputs = sum(message["role"] == "tool" for message in messages)
        # Tool outputs that would leave no room for a reply get half of the remaining tokens.
        if len(ids) >= left and outputs and (share := left // 2 // outputs) >= _MIN_TOOL_TOKENS:
            messages = self.truncate_tool_outputs(added, min(share, self.limits.tool_tokens))
            ids = self._context_ids(messages)
        if len(ids) >= left:
            raise self._limit_error()
        return messages, ids

    def _context_ids(self, messages: list[Message]) -> list[int]:
        last_id = self.turns[-1].sampled_ids[-1]
        return self.template.next_turn_ids(last_id, messages, self.prompt.template_args)

    def _limit_error(self) -> LimitError:
        limits = self.limits
        if len(self.prompt.ids) + limits.response_tokens > limits.positions:
            return LimitError(f"the model's {limits.positions} positions")
        return LimitError(f"max_new_tokens={limits.response_tokens}")

    def _extended_prompt(self, suffix: str, added: list[Message]) -> Prompt:
        """Return the row's prompt with whatever the episode added before its first turn."""
        prompt = self.prompt
        if not (suffix or added):
            if prompt.messages == [EMPTY_PROMPT]:
                raise UserError("the row has no prompt, and `reset` returned none")
            return prompt
        if prompt.messages is None:
            raise UserError("a prompt of raw text or token ids takes no message before a reply")
        *earlier, last = prompt.messages
        last = last | {"content": last["content"] + self.template.escape(suffix)}
        messages = [*earlier, last, *self.template.escape(added)]
        subject = "with what the episode added before its first reply, the prompt"
        return self._rendered(messages, prompt.template_args, subject)

    def _own_prompt(self, messages: list[Message], asked: dict[str, Any]) -> Prompt:
        """Return the prompt of an endpoint's call. It shows the call's tools, and not the row's."""
        fewest = _fewest_tokens(messages) + len(str(asked)) // MAX_CHARS_PER_TOKEN
        if fewest > self._prompt_limit:
            raise self._overlong("the prompt", f"more than {self._prompt_limit}")
        arguments = {k: v for k, v in self.prompt.template_args.items() if k != "tools"}
        messages = self.template.escape(self.truncate_tool_outputs(messages))
        prompt = self._rendered(messages, arguments | self.template.escape(asked), "the prompt")
        if not prompt.ids:
            raise UserError("the prompt has no tokens")
        return prompt

    def _rendered(self, messages: list[Message], arguments: dict[str, Any], subject: str) -> Prompt:
        text, ids = self.template.first_prompt(messages, arguments)
        if len(ids) > self._prompt_limit:
            raise self._overlong(subject, str(len(ids)))
        return replace(self.prompt, text=text, ids=ids, template_args=arguments)

    @property
    def _prompt_limit(self) -> int:
        return max(self.limits.prompt_tokens, len(self.prompt.ids))

    def _overlong(self, subject: str, tokens: str) -> OverlongPromptError:
        return OverlongPromptError(
            f"{subject} has {tokens} tokens, and {self._prompt_limit} fit data.max_prompt_tokens "
            "and the KV cache"
        )


def _fewest_tokens(messages: list[Message]) -> int:
    """Bound the tokens of `messages` from below, since tokenising megabytes stalls the sampler."""
    uncut = (message["content"] for message in messages if message["role"] != "tool")
    chars = sum(map(len, uncut)) + sum(len(str(m.get("tool_calls", ""))) for m in messages)
    return max(chars // MAX_CHARS_PER_TOKEN, sum(bool(m["content"]) for m in messages))
