"""One episode's tokens: its prompt, and each reply as it was sampled, with what came before it."""

from dataclasses import dataclass, replace

import numpy as np

from megatron_fp4.data import Prompt
from megatron_fp4.data.layout import EMPTY_PROMPT
from megatron_fp4.data.turns import TurnTemplate
from megatron_fp4.errors import UserError
from megatron_fp4.rewards.episodes.chat import assistant_message
from megatron_fp4.rewards.episodes.messages import Message, Question, Reply
from megatron_fp4.rollouts.record import FinishReason, Request, Rollout

# Less of a tool's output than this is not worth a turn.
_LEAST_CUT_TOKENS = 8


@dataclass(frozen=True)
class Limits:
    """The most turns, and the most tokens of a prompt, a response, a tool's output and them all."""

    turns: int
    prompt_tokens: int
    response_tokens: int
    tool_tokens: int
    positions: int


@dataclass(frozen=True)
class Lead:
    """What comes before a reply: the messages as the model reads them, and their masked `ids`."""

    question: Question
    messages: list[Message]
    ids: list[int]


@dataclass(frozen=True)
class Turn:
    """A reply with what led to it. `logprobs` [sampled tokens] are the sampler's."""

    lead: Lead
    ids: list[int]
    logprobs: np.ndarray
    reply: Reply


class Transcript:
    """Builds the request for each turn, and at the end the rollout."""

    def __init__(self, prompt: Prompt, seed: int, template: TurnTemplate, limits: Limits) -> None:
        self.turns: list[Turn] = []
        self.prompt = prompt
        self._row_prompt = prompt
        self._seed = seed
        self._template = template
        self._limits = limits

    @property
    def response_ids(self) -> list[int]:
        return [id_ for turn in self.turns for id_ in (*turn.lead.ids, *turn.ids)]

    @property
    def room(self) -> int:
        """The tokens that may still follow."""
        most = min(self._limits.response_tokens, self._limits.positions - len(self.prompt.ids))
        return most - sum(len(turn.lead.ids) + len(turn.ids) for turn in self.turns)

    def lead(self, question: Question) -> Lead | None:
        """What precedes the reply to `question`, or None if no turn or token is left for one."""
        if len(self.turns) >= self._limits.turns:
            return None
        messages = self.cut(question.added)
        if messages:
            arguments = self.prompt.template_args
            self._template.check_shown(messages, arguments, after_reply=bool(self.turns))
        if not self.turns:
            self.prompt = self._opening(question.observation, messages)
            return Lead(question, messages, [])
        ids = self._between(messages)
        room = self.room
        outputs = sum(message["role"] == "tool" for message in messages)
        if len(ids) >= room and outputs and (share := room // 2 // outputs) >= _LEAST_CUT_TOKENS:
            messages = self.cut(question.added, min(share, self._limits.tool_tokens))
            ids = self._between(messages)
        return Lead(question, messages, ids) if len(ids) < room else None

    def request(self, lead: Lead) -> Request:
        earlier = self.response_ids + lead.ids
        return Request(self.prompt.ids, self._seed, lead.question.max_tokens, earlier)

    def cut(self, messages: list[Message], tokens: int | None = None) -> list[Message]:
        """`messages`, with each tool's output cut to so many tokens, or else to the limit."""
        tokens = tokens or self._limits.tool_tokens
        return [
            m | {"content": self._template.cut(m["content"], tokens)} if m["role"] == "tool" else m
            for m in messages
        ]

    def messages(self) -> list[Message]:
        """Those after the row's own, up to the last reply."""
        return [m for t in self.turns for m in (*t.lead.messages, assistant_message(t.reply))]

    def rollout(self, was_refused: bool) -> Rollout:
        """It counts as cut if a limit of the whole episode has ended it."""
        mask = np.array(
            [m for t in self.turns for m in [False] * len(t.lead.ids) + [True] * len(t.ids)], bool
        )
        logprobs = np.zeros(len(mask), np.float32)
        if self.turns:
            logprobs[mask] = np.concatenate([turn.logprobs for turn in self.turns])
        is_cut = was_refused or (not self.room and self.turns[-1].reply.finish_reason == "length")
        reason: FinishReason = "length" if is_cut else "stop"
        return Rollout(self.prompt.ids, self.response_ids, logprobs, reason, mask)

    def _between(self, messages: list[Message]) -> list[int]:
        return self._template.between(self.turns[-1].ids[-1], messages, self.prompt.template_args)

    def _opening(self, observation: str, added: list[Message]) -> Prompt:
        """The row's prompt, with what the episode has added before any reply."""
        prompt = self._row_prompt
        if not (observation or added):
            if prompt.messages == [EMPTY_PROMPT]:
                raise UserError("the row has no prompt, and `reset` returned none")
            return prompt
        if prompt.messages is None:
            raise UserError("a prompt of raw text or token ids takes no message before a reply")
        *earlier, last = prompt.messages
        last = last | {"content": last["content"] + self._template.as_text(observation)}
        messages = [*earlier, last, *self._template.as_text(added)]
        text, ids = self._template.prompt(messages, prompt.template_args)
        if len(ids) > (most := max(self._limits.prompt_tokens, len(prompt.ids))):
            raise UserError(
                f"with what the episode added before its first reply, the prompt has {len(ids)} "
                f"tokens, and {most} fit data.max_prompt_tokens and the KV cache"
            )
        return replace(prompt, text=text, ids=ids)
