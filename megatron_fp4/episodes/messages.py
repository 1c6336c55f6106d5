"""The records that pass between an episode in its worker and the trainer."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal

from megatron_fp4.redaction import hide_episode_keys
from megatron_fp4.rewards import Grade

Message = dict[str, Any]


@dataclass(frozen=True)
class ApiOptions:
    """What a call of the endpoint can ask for, and `chat.reply` cannot.

    template_args: its `tools` and further arguments for the chat template.
    sampling: the sampling settings that it sent. They have no effect, and are only warned about.
    """

    template_args: dict[str, Any]
    sampling: dict[str, Any]
    wants_logprobs: bool
    wants_prompt_ids: bool


@dataclass(frozen=True)
class TurnRequest:
    """Asks the trainer for an assistant turn. An episode's turns form a tree.

    parent: the `id` of the turn that this one follows, or None for a sequence's first turn.
    new_messages: the messages since the parent. In a first turn they follow the row's prompt, or
        are the whole prompt if the request has `api`.
    seed: determines the turn's sampling noise.
    stop: strings that end this turn, besides those of `rollout.stop`.
    prompt_suffix: text from the environment's `reset`, to append to the prompt's last message.
    api: set if the request comes from the endpoint.
    is_first: whether the episode has asked for nothing since its code last started.
    tool_errors: the count so far, so that the trainer knows it even if the episode later crashes.
    """

    parent: bytes | None
    new_messages: list[Message]
    seed: int
    max_tokens: int | None
    stop: tuple[str, ...]
    prompt_suffix: str = ""
    api: ApiOptions | None = None
    is_first: bool = False
    tool_errors: int = 0

    @cached_property
    def id(self) -> bytes:
        """A digest of what is asked, by which a restarted episode finds its earlier turns."""
        return sha256(ascii(replace(self, is_first=False, tool_errors=0)).encode()).digest()


@dataclass(frozen=True)
class Reply:
    """One assistant turn, as `chat.reply` returns it.

    text: all that the model wrote.
    tool_calls: its calls, in transformers' format.
    content, reasoning: what it wrote outside its calls and its thinking, and that thinking.
    """

    text: str
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"
    content: str = ""
    reasoning: str = ""


@dataclass(frozen=True)
class SampledTurn:
    """The trainer's answer to a `TurnRequest`.

    id: the `parent` of the turns that follow this one.
    prompt_tokens: how many tokens come before the turn. `prompt_ids` has them, if they were wanted.
    logprobs: the UTF-8 bytes and the log-prob of each of `token_ids`, if they were wanted.
    """

    id: bytes
    reply: Reply
    token_ids: list[int]
    prompt_tokens: int
    prompt_ids: list[int] | None = None
    logprobs: list[tuple[bytes, float]] | None = None


@dataclass(frozen=True)
class Refusal:
    """The trainer's answer if it samples no turn.

    is_overlong: whether a limit of turns or tokens is the cause, and not a fault in the request.
    """

    reason: str
    is_overlong: bool = True


TurnAnswer = SampledTurn | Refusal
EPISODE_ENDED = Refusal("the episode has ended")
# Past its limits an episode is refused turns, and a loop of fixed length can still finish and
# return its reward. An episode that is refused more often than this is in an endless loop.
MAX_REFUSALS = 100


@dataclass(frozen=True)
class EpisodeResult:
    """The state of an episode when the user's code returned.

    grade: the episode's own reward, or None if it leaves grading to the reward function.
    has_asked: whether it has asked for a turn since its code last started.
    new_messages: the messages that it added after its last turn.
    environment: a snapshot of its environment, for the reward function.
    tool_lists: the pickled outputs of tools that returned lists, by the `tool_call_id`.
    """

    grade: Grade | None
    has_asked: bool
    tool_errors: int
    new_messages: list[Message] = field(default_factory=list)
    environment: dict[str, bytes] | None = None
    tool_lists: dict[str, bytes] = field(default_factory=dict)


def content_text(content: Any) -> str:
    """Convert a message's content or a tool's output, which may be content blocks, to text."""
    if isinstance(content, list) and content and all(isinstance(b, dict) for b in content):
        if any(block.get("type") == "image" and "image" in block for block in content):
            raise ValueError("a message holds an image, and only text is supported")
        if all(block.keys() == {"type", "text"} and block["type"] == "text" for block in content):
            return "".join(str(block["text"]) for block in content)
    return str(content)


def cut_tool_output(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else text[:max_chars] + "…"


def to_json_types(value: Any) -> Any:
    """Convert `value` to JSON types and valid Unicode, so the trainer unpickles no user's class.

    An episode's API key is removed, since it would reach the model and the rollout files.
    """
    text = hide_episode_keys(json.dumps(value, default=str, ensure_ascii=False))
    return json.loads(text.encode(errors="replace"))
