"""What an episode in a worker and the trainer say to each other."""

from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]


@dataclass(frozen=True)
class Question:
    """A wish for a reply, after `turns` earlier ones and the messages `added` since the last.

    `observation` goes on the end of the prompt's last message, before the first reply.
    """

    turns: int
    added: list[Message]
    observation: str
    max_tokens: int | None
    tool_errors: int


@dataclass(frozen=True)
class Reply:
    """One turn of the assistant. Its `tool_calls` are in transformers' form."""

    text: str
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"


@dataclass(frozen=True)
class Ending:
    """How an episode stood when it returned.

    was_refused: whether it asked for a reply when no turn or token was left.
    environment: the environment's attributes, each pickled on its own.
    """

    turns: int
    added: list[Message]
    tool_errors: int
    was_refused: bool
    environment: dict[str, bytes] | None


def content_text(content: Any) -> str:
    """A message's content or a tool's output as text. It may be a list of content blocks."""
    if isinstance(content, list) and content and all(isinstance(b, dict) for b in content):
        if any(block.get("type") == "image" and "image" in block for block in content):
            raise ValueError("a message holds an image, and only text is supported")
        if all(block.keys() == {"type", "text"} and block["type"] == "text" for block in content):
            return "".join(str(block["text"]) for block in content)
    return str(content)
