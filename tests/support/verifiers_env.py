"""A `verifiers` environment as its users write one, and the episode that plays it."""

import zlib

import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI


def add(left: int, right: int) -> int:
    """Add two numbers."""
    return left + right


def checksum(completion, **_):
    """A reward on which a random model's responses differ."""
    return zlib.crc32(str(completion[-1]["content"]).encode()) % 100 / 100 if completion else 0.0


ENVIRONMENT = vf.ToolEnv(
    dataset=Dataset.from_list([{"question": "2+3?", "answer": "5"}]),
    tools=[add],
    rubric=vf.Rubric(funcs=[checksum]),
    max_turns=3,
)


async def play(chat, row):
    async with AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key, timeout=None) as client:
        task = {"prompt": chat.messages, "answer": row.get("answer", ""), "example_id": 0}
        served = vf.OpenAIChatCompletionsClient(client)
        output = await ENVIRONMENT.run_rollout(task, served, "policy", sampling_args={})
    return output["reward"]
