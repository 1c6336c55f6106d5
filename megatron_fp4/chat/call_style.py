"""Gives the tool calls in a message the shape that a chat template expects."""

import json
from typing import Any, NamedTuple

from pydantic_core import from_json

from megatron_fp4.errors import UserError


class CallStyle(NamedTuple):
    """What a template needs to render a call. Most need neither of these, and DeepSeek's both.

    text_arguments: a call's `arguments` are JSON text, and not an object.
    null_content: a message that has calls and no text has the content None, and not "".
    """

    text_arguments: bool = False
    null_content: bool = False

    def apply(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return `message` in this style, whichever form its calls' arguments have."""
        if not (isinstance(calls := message.get("tool_calls"), list) and calls):
            return message
        content = {"content": None} if self.null_content and not message["content"] else {}
        return message | content | {"tool_calls": [self._styled(call) for call in calls]}

    def _styled(self, call: Any) -> Any:
        if isinstance(call, dict) and "function" in call:
            return {"type": "function"} | call | {"function": self._styled(call["function"])}
        if not isinstance(call, dict) or "arguments" not in call:
            return call
        arguments = call["arguments"]
        if self.text_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        elif not self.text_arguments and isinstance(arguments, str):
            arguments = _decoded(arguments)
        return call | {"arguments": arguments}


CALL_STYLES = [CallStyle(text, null) for null in (False, True) for text in (False, True)]


def _decoded(text: str) -> dict[str, Any]:
    try:
        arguments = from_json(text.strip() or "{}")
        # A column of the Json type adds one more layer of quotes to JSON text.
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise UserError(f"a tool call's arguments are not a JSON object: {text[:80]!r}.")
    return arguments
