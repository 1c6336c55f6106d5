"""Reads and checks the body of a chat completion request."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    ValidationError,
    field_validator,
    model_validator,
)

from megatron_fp4.episodes.endpoint.errors import ApiError
from megatron_fp4.episodes.messages import ApiOptions, Message, cut_tool_output
from megatron_fp4.redaction import hide_episode_keys

# These fields describe a call, and say nothing about how to sample it.
_LABELS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "modalities"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt"),
}
# With these values, sampling settings that the config lacks are off.
_OFF = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens"), 0),
    **{"repetition_penalty": 1, "logit_bias": {}},
}
_MAX_IGNORED_FIELDS = 16
# `apply_chat_template` reads these itself. They would replace the template or change its ending.
_RENDERING_OPTIONS = {"chat_template", "tools", "add_generation_prompt", "continue_final_message"}


def _text(content: Any) -> Any:
    """Join the parts of a message's content."""
    if not isinstance(content, list):
        return "" if content is None else content
    is_text = (isinstance(p, dict) and isinstance(p.get("text"), str) for p in content)
    if not all(is_text):
        raise ValueError("only text is supported")
    return "".join(part["text"] for part in content)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Model(BaseModel):
    """Mutable defaults come from factories, since pydantic would deep-copy them in every call."""

    @model_validator(mode="before")
    @classmethod
    def _read_null_as_unset(cls, fields: Any) -> Any:
        is_object = isinstance(fields, dict)
        return {k: v for k, v in fields.items() if v is not None} if is_object else fields


class _Function(_Model):
    name: str
    arguments: Annotated[Json[dict[str, Any]], BeforeValidator(lambda text: text or "{}")] = {}


class _ToolCall(_Model):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Message(_Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] = Field(default_factory=list)
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )


class _StreamOptions(_Model):
    include_usage: bool = False


class ChatRequest(_Model):
    """The fields of OpenAI's and vLLM's request that have an effect. All others are `extra`."""

    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1, max_length=10_000)
    model: str = "policy"
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024)]],
        BeforeValidator(_listed),
    ] = Field(default_factory=list, max_length=64)
    include_stop_str_in_output: bool = False
    n: int = Field(1, ge=1, le=128)
    seed: int | None = None
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)
    logprobs: bool = False
    top_logprobs: int = 0
    return_token_ids: bool = False
    response_format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})
    chat_template_kwargs: dict[str, bool | int | str | None] = Field(default_factory=dict)
    functions: list[Any] = Field(default_factory=list)
    continue_final_message: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Read a request or raise `ApiError`. An episode's key is removed from its text."""
        try:
            return cls.model_validate_json(hide_episode_keys(body.decode()))
        except UnicodeDecodeError:
            raise ApiError("The request's body is not UTF-8.") from None
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))[:200]
            problem = first["msg"].removeprefix("Value error, ")
            raise ApiError(f"Invalid {param or 'body'}: {problem}.", param=param or None) from None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def parses_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def template_messages(self, max_tool_chars: int) -> list[Message]:
        """Return the messages for the chat template, which may need a tool's name in its output."""
        names: dict[str | None, str] = {}
        messages = []
        for given in self.messages:
            role = "system" if given.role == "developer" else given.role
            message: Message = {"role": role, "content": given.content}
            if given.name is not None:
                message["name"] = given.name
            if given.tool_call_id is not None:
                message["tool_call_id"] = given.tool_call_id
            if given.tool_calls:
                message["tool_calls"] = [call.model_dump() for call in given.tool_calls]
                names |= {call.id: call.function.name for call in given.tool_calls}
            if given.reasoning_content:
                message["reasoning_content"] = given.reasoning_content
            if given.role == "tool":
                message["content"] = cut_tool_output(given.content, max_tool_chars)
                message["name"] = given.name or names.get(given.tool_call_id, "")
            messages.append(message)
        return messages

    def options(self) -> ApiOptions:
        arguments = self.chat_template_kwargs | ({"tools": self.tools} if self.tools else {})
        return ApiOptions(arguments, self._ignored(), self.logprobs, self.return_token_ids)

    def _ignored(self) -> dict[str, Any]:
        """Return the fields that may be meant to change the sampling, shortened for a warning."""
        fields = {
            name[:60]: value if isinstance(value, int | float) else json.dumps(value)[:60]
            for name, value in (self.model_extra or {}).items()
            if name not in _LABELS and value != _OFF.get(name)
        }
        if fields.get("top_k") == -1:
            fields["top_k"] = 0
        return dict(sorted(fields.items())[:_MAX_IGNORED_FIELDS])

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for function in (tool.get("function") for tool in tools):
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError("each tool needs a function with a name")
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _check_tool_choice(cls, choice: Any) -> Any:
        if choice not in ("auto", "none"):
            raise ValueError("forcing a call would bias the gradient, so use auto or none")
        return choice

    @field_validator("response_format")
    @classmethod
    def _check_response_format(cls, form: dict[str, Any]) -> dict[str, Any]:
        if form.get("type") != "text":
            raise ValueError("constrained decoding would bias the gradient, so ask in the prompt")
        return form

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_template_args(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if refused := sorted(arguments.keys() & _RENDERING_OPTIONS):
            raise ValueError(f"a call cannot set {refused[0]}")
        return arguments

    @field_validator("top_logprobs", "functions", "continue_final_message")
    @classmethod
    def _refuse_unsupported(cls, value: Any) -> Any:
        if value:
            raise ValueError("it is not supported")
        return value
