"""An episode of four turns for random models, which call no tool by themselves."""

import os
import random
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cache, partial
from typing import Any

TURNS = 4
# Returns the text of the next turn, given the chat so far and a number of tokens.
Ask = Callable[[list[Any], int], Awaitable[str]]
_shared_tls = cache(ssl.create_default_context)


def wait(seconds: float, fault: str) -> str:
    """Wait, as a blocking client does.

    Args:
        seconds: How long.
        fault: `hang`, `crash` or nothing.
    """
    if fault == "crash":
        os.abort()
    time.sleep(86400 if fault == "hang" else seconds)
    return "done"


async def play(chat: Any, row: dict[str, Any]) -> float:
    """Get each turn in the way that the row's `through` names, and call the tool after it."""
    slow_turn = random.Random(chat.seed).randrange(TURNS)
    async with WAYS[row["through"]](chat) as ask:
        messages = list(chat.messages)
        for turn in range(TURNS):
            reply = await ask(messages, row["turn_tokens"])
            arguments = {"seconds": row["wait"] * (turn == slow_turn), "fault": row["fault"]}
            output = await chat.call({"function": {"name": "wait", "arguments": arguments}})
            messages += [
                {"role": "assistant", "content": reply},
                {"role": "tool", "tool_call_id": "call", "content": output},
            ]
    return 1.0


@asynccontextmanager
async def _chat_reply(chat: Any) -> AsyncIterator[Ask]:
    async def ask(_messages: list[Any], tokens: int) -> str:
        return (await chat.reply(tokens)).text

    yield ask


@asynccontextmanager
async def _openai_client(chat: Any, shares_tls: bool) -> AsyncIterator[Ask]:
    """By default, each client reads the system's certificates, although the URL is not HTTPS."""
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient

    async def ask(messages: list[Any], tokens: int) -> str:
        create = client.chat.completions.create
        completion = await create(model="policy", messages=messages, max_tokens=tokens)
        return completion.choices[0].message.content or ""

    http = DefaultAsyncHttpxClient(verify=_shared_tls()) if shares_tls else None
    async with AsyncOpenAI(
        base_url=chat.base_url, api_key=chat.api_key, http_client=http
    ) as client:
        yield ask


@asynccontextmanager
async def _aiohttp_client(chat: Any) -> AsyncIterator[Ask]:
    from aiohttp import ClientSession

    async def ask(messages: list[Any], tokens: int) -> str:
        body = {"messages": messages, "max_tokens": tokens}
        async with client.post(f"{chat.base_url}/chat/completions", json=body) as response:
            return (await response.json())["choices"][0]["message"]["content"]

    async with ClientSession(headers={"Authorization": f"Bearer {chat.api_key}"}) as client:
        yield ask


WAYS: dict[str, Callable[[Any], AbstractAsyncContextManager[Ask]]] = {
    "chat.reply": _chat_reply,
    "aiohttp": _aiohttp_client,
    "openai, shared TLS": partial(_openai_client, shares_tls=True),
    "openai": partial(_openai_client, shares_tls=False),
}
