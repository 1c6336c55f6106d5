"""Writes sampled turns as OpenAI's chat completion, whole or as the chunks of a stream."""

import json
import time
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from megatron_fp4.episodes.endpoint.request import ChatRequest
from megatron_fp4.episodes.messages import Message, Reply, SampledTurn

Json = dict[str, Any]
_THINK_END = "</think>"


class Choice(NamedTuple):
    """A sampled turn, and the message that the client gets for it."""

    turn: SampledTurn
    message: Message


def reply_message(request: ChatRequest, turn: SampledTurn) -> Message:
    """Return the assistant's message, with its calls' arguments as objects.

    A malformed call stays in the content, as does any call if the request offers no tools.
    """
    reply = turn.reply
    content, reasoning, calls = reply.content, reply.reasoning, []
    if request.parses_calls:
        calls = [call for call in reply.tool_calls if "error" not in call]
    elif not (reasoning or _THINK_END in reply.text):
        content = reply.text
    elif reply.tool_calls:
        content = reply.text.partition(_THINK_END)[2].strip()
    if ending := _stop_ending(request, reply):
        if content:
            content = _without_ending(content, ending)
        else:
            reasoning = _without_ending(reasoning, ending)
    calls = [
        {"id": _call_id(turn, number), **call}
        for number, call in enumerate(calls if request.parallel_tool_calls else calls[:1])
    ]
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    present = {name: value for name, value in optional.items() if value}
    return {"role": "assistant", "content": (content or None) if calls else content, **present}


def completion(request: ChatRequest, choices: Sequence[Choice]) -> Json:
    """Return the response's body. As in vLLM, `return_token_ids` adds the ids of both sides."""
    first = choices[0].turn
    sampled = sum(len(choice.turn.token_ids) for choice in choices)
    return {
        "id": f"chatcmpl-{first.id.hex()[:32]}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_choice(request, index, choice) for index, choice in enumerate(choices)],
        "usage": {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": sampled,
            "total_tokens": first.prompt_tokens + sampled,
        },
        **({"prompt_token_ids": first.prompt_ids} if request.return_token_ids else {}),
    }


def chunks(request: ChatRequest, whole: Json) -> Iterator[Json]:
    """Yield the `whole` completion as a stream: each choice's role, content and end, then usage."""
    head = {name: whole[name] for name in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    prompt = {name: whole[name] for name in ("prompt_token_ids",) if name in whole}
    for choice in whole["choices"]:
        fields = dict(choice)
        delta, reason = dict(fields.pop("message")), fields.pop("finish_reason")
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": n, **c} for n, c in enumerate(delta["tool_calls"])]
        part: Json = {"index": choice["index"], "delta": {}, "finish_reason": None}
        yield head | prompt | {"choices": [part | {"delta": {"role": delta.pop("role")}}]}
        yield head | {"choices": [part | fields | {"delta": delta}]}
        yield head | {"choices": [part | {"finish_reason": reason}]}
    if request.stream_options.include_usage:
        yield head | {"choices": [], "usage": whole["usage"]}


def _choice(request: ChatRequest, index: int, choice: Choice) -> Json:
    turn, message = choice
    reason: str = turn.reply.finish_reason
    if "tool_calls" in message:
        message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
        reason = "tool_calls" if reason == "stop" else reason
    return {
        "index": index,
        "message": message,
        "finish_reason": reason,
        "logprobs": turn.logprobs and {"content": [_logprob(*pair) for pair in turn.logprobs]},
        **({"token_ids": turn.token_ids} if request.return_token_ids else {}),
    }


def _logprob(token: bytes, logprob: float) -> Json:
    text = token.decode(errors="replace")
    return {"token": text, "bytes": list(token), "logprob": logprob, "top_logprobs": []}


def _with_text_arguments(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _call_id(turn: SampledTurn, number: int) -> str:
    """Return an id of 9 characters, as Mistral's templates need. They show it, so it is seeded."""
    return sha256(turn.id + str(number).encode()).hexdigest()[:9]


def _stop_ending(request: ChatRequest, reply: Reply) -> str:
    """Return the reply's text from its first stop string on, which OpenAI's API leaves out."""
    starts = [reply.text.index(string) for string in request.stop if string in reply.text]
    return reply.text[min(starts) :] if starts and not request.include_stop_str_in_output else ""


def _without_ending(text: str, ending: str) -> str:
    """Remove `ending`, whose outer whitespace the parser of replies may have stripped already."""
    forms = (ending, ending.rstrip(), ending.strip())
    return text.removesuffix(next(filter(text.endswith, forms), ""))
