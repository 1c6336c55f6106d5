"""The `prompts` and `completions` that a reward in TRL's form gets, against TRL's own."""

import ast
from dataclasses import replace
from types import SimpleNamespace

import pytest

from megatron_fp4.tasks.task import open_task
from tests.support.chat_templates import PLAIN, chat_tokenizer
from tests.support.grading import PROMPT, grade, open_grader, response_to, reward_file
from tests.support.runs import tiny_config
from tests.support.scripted import AGENTS, call, play, runner_for

CONVERSATION = replace(PROMPT, raw_prompt=PROMPT.messages)
RECORDER = """
def score(prompts, completions, path, **kwargs):
    open(path, "w").write(repr((prompts[0], completions[0])))
    return [0]
"""
THINKING = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|open|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"close": "<|close|>", "content": "text"},
    },
}


def test_an_episodes_replies_are_parsed_and_its_tools_lists_stay_lists(tmp_path):
    rows, seen = "[(1, 'a'), (2, None)]", tmp_path / "seen"
    calls = call("run", code=rows) + call("run", code="[]") + call("increment", step=2)
    replies = [f"<think>Look it up.</think>\nOne moment.{calls}", "<think>Found.</think>\n*yes*"]
    settings = (f"rollout.environment={AGENTS}:Counter", f"rollout.tools={AGENTS}:run")
    settings += ("rollout.max_new_tokens=999", "data.max_prompt_tokens=999")
    with_tools = replace(CONVERSATION, template_args={"tools": [{"function": {"name": "run"}}]})
    with runner_for(*settings, describe_tools=False) as runner:
        (response,) = play(runner, {"start": 1, "replies": replies}, prompt=with_tools)
    with open_grader(reward_file(tmp_path, RECORDER), kwargs={"path": str(seen)}) as grader:
        grade(grader, response)

    def called(name, **arguments):
        return {"type": "function", "function": {"name": name, "arguments": arguments}}

    prompt, completion = ast.literal_eval(seen.read_text())
    assert prompt == [{"role": "user", "content": "2+3? Start at 1."}]
    assert completion == [
        {
            "role": "assistant",
            "reasoning_content": "Look it up.",
            "content": "One moment.",
            "tool_calls": [
                called("run", code=rows),
                called("run", code="[]"),
                called("increment", step=2),
            ],
        },
        {"role": "tool", "name": "run", "content": [(1, "a"), (2, None)]},
        {"role": "tool", "name": "run", "content": []},
        {"role": "tool", "name": "increment", "content": "3"},
        {"role": "assistant", "reasoning_content": "Found.", "content": "*yes*"},
    ]


@pytest.mark.parametrize(
    ("response_template", "expected"),
    [
        (THINKING, {"reasoning_content": "Add.", "content": "5"}),
        (None, {"content": "<think>Add.</think>5"}),
    ],
)
def test_a_single_turn_is_parsed_only_under_a_response_template(
    response_template, expected, tmp_path
):
    tokenizer, seen = chat_tokenizer(PLAIN, response_template=response_template), tmp_path / "seen"
    reward = (f"reward.function={reward_file(tmp_path, RECORDER)}", f"reward.kwargs.path={seen}")
    text = "<think>Add.</think>5"
    with open_task(tiny_config(*reward), SimpleNamespace(tokenizer=tokenizer)) as task:
        grade(task.grader, response_to(CONVERSATION, text, tokenizer.encode(text)))
    assert ast.literal_eval(seen.read_text())[1] == [{"role": "assistant", **expected}]
