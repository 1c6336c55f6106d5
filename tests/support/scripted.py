"""Play episodes in real workers, with scripted replies in place of the sampler."""

import json
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from megatron_fp4.episodes.runner import open_episodes
from megatron_fp4.rollouts.record import Request, Rollout
from tests.support.chat_templates import PLAIN, chat_tokenizer
from tests.support.grading import PROMPT
from tests.support.runs import ROOT, tiny_config

AGENTS = f"{ROOT}/tests/support/agents.py"
TOKENIZER = chat_tokenizer(PLAIN)
(CLOSE,) = TOKENIZER.encode("<|close|>")


@contextmanager
def runner_for(*settings, template=PLAIN, describe_tools=True):
    """Start the workers. Describing the tools costs seconds, in which a worker imports torch."""
    config = tiny_config("rollout.max_new_tokens=400", "data.max_prompt_tokens=50", *settings)
    tokenizer = chat_tokenizer(template)
    positions = SimpleNamespace(max_positions=4096)
    model = SimpleNamespace(tokenizer=tokenizer, eos_ids=tokenizer.eos_ids, architecture=positions)
    no_schemas = patch("megatron_fp4.episodes.runner._load_tool_schemas", return_value=[])
    with nullcontext() if describe_tools else no_schemas, open_episodes(config, model) as opened:
        runner, data = opened
        yield SimpleNamespace(play=runner.play, settings=config.rollout, data=data)


def play(runner, *episodes, prompt=PROMPT, say=None):
    """Return the response to each row. The model says the row's `replies`, and then "Done".

    `say`, if given, returns the text for each of the sampler's requests instead.
    """
    prompts = [replace(prompt, row=row) for row in episodes]
    requests = [Request(PROMPT.ids, seed) for seed in range(len(episodes))]
    batch = runner.play(prompts, requests, runner.settings)
    replies = [iter(row.get("replies", ())) for row in episodes]
    results = {}
    for index in range(len(episodes)):
        batch.start(index)
    while len(results) < len(episodes):
        events = batch.poll(120)
        assert events
        for index, event in events:
            if isinstance(event, Rollout):
                results[index] = batch.response(index)
                continue
            room = runner.settings.max_new_tokens - len(event.earlier_ids)
            text = say(event) if say else next(replies[index], "Done")
            ids = [*text.encode(), CLOSE][:room][: event.max_new_tokens]
            reason = "stop" if ids[-1] == CLOSE else "length"
            turn = Rollout(event.input_ids, ids, [-1.0] * len(ids), reason)
            batch.deliver(index, turn, event.slot)
    return [results[index] for index in range(len(episodes))]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def outputs(response):
    return [m["content"] for m in response.episode.transcript if m["role"] == "tool"]
