"""Episodes that reach the model through the `openai` client. Workers import this file."""

import asyncio
import json
import os
import pickle
import random
import subprocess
import sys
import zlib
from pathlib import Path

import openai

from megatron_fp4.episodes.endpoint import session

ADD = {
    "type": "function",
    "function": {"name": "add", "parameters": {"type": "object", "properties": {}}},
}
CHILD = """
import json, os, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["KEY"]}
request = urllib.request.Request(os.environ["URL"] + "/chat/completions", body, headers)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


async def until(path):
    while not Path(path).exists():
        await asyncio.sleep(0.01)


async def mebibytes(count):
    """A body that is sent in chunks, with no declared length."""
    for _ in range(count):
        yield b"x" * 2**20


def ask_from_a_child(chat):
    variables = os.environ | {"URL": chat.base_url, "KEY": chat.api_key}
    return subprocess.check_output([sys.executable, "-c", CHILD], env=variables, text=True)


async def obey(chat, row):
    """Run the row's `script`, which is the body of a coroutine, and store what it has `seen`."""
    client = openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key, max_retries=0)

    async def create(*messages, **options):
        return await client.chat.completions.create(model="m", messages=messages, **options)

    async def ask(*messages, **options):
        return (await create(*messages, **options)).choices[0].message

    async def error_of(call):
        try:
            await call
        except openai.APIStatusError as error:
            return {"status": error.status_code, **error.response.json()["error"]}

    scope = globals() | locals() | {"seen": (seen := [])}
    exec("async def play():\n  " + row["script"].replace("\n", "\n  "), scope)
    async with client:
        reward = await scope["play"]()
    if "seen" in row:
        plain = [x.to_dict() if isinstance(x, openai.BaseModel) else x for x in seen]
        Path(row["seen"]).write_bytes(pickle.dumps(plain))
    return reward


async def delegate(chat, row):
    """Ask, follow up in two ways at once, retry up to twice, and answer from a summary."""

    async def ask(*messages):
        await asyncio.sleep(random.random() * float(os.environ.get("MOST_DELAY_S", 0)))
        completion = await client.chat.completions.create(
            model="policy", messages=messages, max_tokens=4
        )
        return completion.choices[0].message.content

    async with openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        history = [*chat.messages, assistant(await ask(*chat.messages))]
        notes = await asyncio.gather(ask(*history, user("A")), ask(*history, user("B")))
        retried = [await ask(*chat.messages) for _ in range(chat.seed % 3)]
        answer = await ask(user(f"{zlib.crc32(json.dumps([notes, retried]).encode()):x}"))
    return zlib.crc32(answer.encode()) % 100 / 100


async def append(chat, row):
    """Take three turns, through `chat.reply` or through the endpoint."""
    # The endpoint derives a seed for each call. With the episode's own, both ways sample alike.
    session.derive_seed = lambda seed, *_: seed
    client = openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key)
    messages, checksum = list(chat.messages), 0
    for turn in range(3):
        tokens = 1 + turn + chat.seed % 4
        if row["through"] == "reply":
            if turn:
                chat.add(**messages[-1])
            text = (await chat.reply(tokens)).text
        else:
            completion = await client.chat.completions.create(
                model="policy", messages=messages, max_tokens=tokens
            )
            text = completion.choices[0].message.content
        checksum = zlib.crc32(text.encode(), checksum)
        messages += [assistant(text), user(str(checksum % 1000))]
    await client.close()
    return checksum % 100 / 100
