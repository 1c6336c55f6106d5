"""An episode of several turns for random models, which call no tool by themselves."""

import os
import random
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cache, partial
from typing import Any

from aiohttp import ClientSession
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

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
    slow_turn = random.Random(chat.seed).randrange(row["turns"])
    async with WAYS[row["through"]](chat) as ask:
        messages = list(chat.messages)
        for turn in range(row["turns"]):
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
    """Each client parses the CA file, unless it `shares_tls` or only SSL_CERT_DIR is set."""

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
