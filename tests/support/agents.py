"""Episodes, tools and an environment, written as users write them. Workers import this file."""

import asyncio
import os
import random
import threading
import time
import zlib
from pathlib import Path
from typing import Protocol


async def converse(chat, row):
    """Take one to four turns of random length, each followed by a tool message of random length."""
    draw = random.Random(chat.seed)
    if draw.random() < 0.3:
        chat.add("user", "First, think.")
    checksum = 0
    for _ in range(draw.randint(1, 4)):
        reply = await chat.reply(max_tokens=draw.randint(1, 6))
        checksum = zlib.crc32(reply.text.encode(), checksum)
        await asyncio.sleep(random.random() * float(os.environ.get("MOST_DELAY_S", 0)))
        chat.add("tool", str(checksum) * draw.randint(0, 3))
    return checksum % 100 / 100


async def obey(chat, row):
    """Run the row's `script`, which is the body of a coroutine."""
    scope = dict(globals())
    exec("async def play(chat, row):\n  " + row["script"].replace("\n", "\n  "), scope)
    return await scope["play"](chat, row)


async def until(path):
    while not Path(path).exists():
        await asyncio.sleep(0.01)


def add(left: int, right: int = 0) -> int:
    """Add two numbers.

    Args:
        left: One.
        right: The other.
    """
    return left + right


async def run(code: str) -> str:
    """Evaluate Python on the event loop.

    Args:
        code: An expression.
    """
    return eval(code)


def run_plainly(code: str) -> str:
    """Evaluate Python.

    Args:
        code: An expression.
    """
    return eval(code, {"os": os, "time": time, "meeting": meeting, "signal": signal})


async def wait(seconds: float) -> None:
    """Do nothing for a while.

    Args:
        seconds: For how long.
    """
    await asyncio.sleep(seconds)


class Webpage(Protocol):
    text: str


def fetch() -> Webpage:
    """A type that nothing can check at run time."""
    return "page"


def undescribed(x):
    return x


meeting = threading.Barrier(20)
signal = threading.Event()
TOOLS = [add, run, run_plainly, fetch]


class Counter:
    """An environment without a reward of its own."""

    def __init__(self):
        self.lock = threading.Lock()
        self.thread = threading.get_ident()

    def reset(self, start):
        self.count = start
        return f" Start at {start}."

    def increment(self, step: int) -> int:
        """Count on.

        Args:
            step: By how much.
        """
        assert self.thread == threading.get_ident()
        self.count += step
        return self.count

    @property
    def doubled(self):
        return 2 * self.count

    def _hidden(self):
        pass


class ScoredCounter(Counter):
    async def get_reward(self):
        return self.count


class SelfTaught:
    """It writes its own prompt, and adds a tool in `__init__`, like OpenReward's."""

    def __init__(self):
        type(self).increment = Counter.increment
        self.thread = threading.get_ident()

    def reset(self, is_mute=False):
        self.count = 7
        return None if is_mute else [{"type": "text", "text": "Count to 9."}]

    def get_reward(self):
        return self.count

    def _left(self):
        return 9 - self.count


def counts_left(completions, environments, **columns):
    return [{"score": e._left() / 10, "typed": isinstance(e, SelfTaught)} for e in environments]


def doubled_counts(completions, environments, **columns):
    return [environment.doubled for environment in environments]


def last_reply_length(solution_str, transcript):
    return {"score": len(solution_str), "messages": len(transcript)}
