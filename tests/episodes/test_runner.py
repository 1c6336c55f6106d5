"""Episodes in real workers, with a script in the model's place."""

import json
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from megatron_fp4.errors import UserError
from megatron_fp4.rewards import Grade, RewardMonitor
from megatron_fp4.rewards.episodes.agent import open_agent
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.training.groups import Group, Response
from megatron_fp4.training.metrics import check_grades
from tests.support.chat_templates import PLAIN, chat_tokenizer
from tests.support.grading import PROMPT
from tests.support.runs import ROOT, tiny_config

AGENTS = f"{ROOT}/tests/support/agents.py"
TOKENIZER = chat_tokenizer(PLAIN)
(CLOSE,) = TOKENIZER.encode("<|close|>")
OBEDIENT = (f"rollout.episode={AGENTS}:obey", f"rollout.tools={AGENTS}:TOOLS")


@contextmanager
def agent_for(*settings, template=PLAIN):
    config = tiny_config(
        "rollout.max_new_tokens=400", "reward.timeout_s=60", "data.max_prompt_tokens=50", *settings
    )
    tokenizer = chat_tokenizer(template)
    positions = SimpleNamespace(max_positions=4096)
    model = SimpleNamespace(tokenizer=tokenizer, eos_ids=tokenizer.eos_ids, architecture=positions)
    with open_agent(config, model) as (agent, data):
        yield SimpleNamespace(play=agent.play, settings=config.rollout, data=data)


@pytest.fixture(scope="module")
def obedient():
    with agent_for(*OBEDIENT, "rollout.max_turns=3", "rollout.max_tool_tokens=200") as agent:
        yield agent


@pytest.fixture(scope="module")
def tool_user():
    with agent_for(f"rollout.tools={AGENTS}:TOOLS", "rollout.max_new_tokens=999") as agent:
        yield agent


def play(agent, *episodes):
    """Each episode is a row, with the model's `replies` in it. After those it says "Done"."""
    prompts = [replace(PROMPT, row=row) for row in episodes]
    requests = [Request(PROMPT.ids, seed) for seed in range(len(episodes))]
    round_ = agent.play(prompts, requests, agent.settings)
    replies = [iter(row.get("replies", ())) for row in episodes]
    results = {}
    for index in range(len(episodes)):
        round_.start(index)
    while len(results) < len(episodes):
        moves = round_.moves(120)
        assert moves
        for index, move in moves:
            if isinstance(move, Rollout):
                results[index] = move, round_.outcome(index)
                continue
            room = agent.settings.max_new_tokens - len(move.earlier_ids)
            ids = [*next(replies[index], "Done").encode(), CLOSE][:room][: move.max_new_tokens]
            reason = "stop" if ids[-1] == CLOSE else "length"
            round_.answer(index, Rollout(move.input_ids, ids, [-1.0] * len(ids), reason))
    return [results[index] for index in range(len(episodes))]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def outputs(outcome):
    return [message["content"] for message in outcome.transcript if message["role"] == "tool"]


def test_sampled_ids_stay_and_only_what_lies_between_is_masked(obedient):
    script = (
        "first = await chat.reply(max_tokens=3)\nchat.add('user', first.finish_reason)\n"
        "second = await chat.reply()\nchat.add('user', 'Never read.')\n"
        "return {'score': len(first.text + second.text), 'messages': len(chat.messages)}"
    )
    # Tokenised again, the second reply would be one special token.
    ((rollout, outcome),) = play(obedient, {"script": script, "replies": ["abcdef", "<|open|>"]})
    between = TOKENIZER.encode("<|close|>\n<|open|>user\nlength<|close|>\n<|open|>assistant\n")
    mask = [True] * 3 + [False] * len(between) + [True] * 9
    ids = [*b"abc", *between, *b"<|open|>", CLOSE]
    assert rollout == Rollout(PROMPT.ids, ids, [-1.0 * m for m in mask], "stop", mask)
    assert (outcome.grade.reward, outcome.grade.parts, outcome.turns) == (11, {"messages": 5}, 2)


def test_what_is_added_before_the_first_reply_joins_the_prompt_within_its_limit(obedient):
    script = "chat.add('user', row['text'])\nawait chat.reply()"
    short, long = play(obedient, *({"script": script, "text": t} for t in ("<|close|>", "x" * 30)))
    before, after = "<|open|>user\n2+3?<|close|>\n<|open|>user\n", "<|close|>\n<|open|>assistant\n"
    ids = [*TOKENIZER.encode(before), *b"<|close|>", *TOKENIZER.encode(after)]
    assert short[0] == Rollout(ids, [*b"Done", CLOSE], [-1.0] * 5)
    assert "data.max_prompt_tokens" in long[1].grade.error


@pytest.mark.parametrize(
    ("script", "turns", "reward"),
    [
        ("for _ in range(9): reply = await chat.reply()\nreturn reply.text == ''", 3, 1),
        ("await chat.reply()\nchat.add('user', 'x' * 400)\nawait chat.reply()\nreturn 2", 1, 2),
        ("while True:\n  try: await chat.reply()\n  except Exception: pass", 3, None),
    ],
)
def test_past_its_turns_or_tokens_an_episode_gets_empty_replies(obedient, script, turns, reward):
    ((rollout, outcome),) = play(obedient, {"script": script})
    assert (outcome.turns, outcome.grade and outcome.grade.reward) == (turns, reward)
    assert rollout.truncated
    assert rollout.response_mask[-1]


def test_a_tools_output_is_cut_to_its_limit_and_then_to_the_room(obedient):
    script = "for _ in range(3):\n  await chat.reply()\n  chat.add('tool', 'x' * 10**6)"
    ((_, outcome),) = play(obedient, {"script": script})
    # The second output comes after two replies of 5 tokens, 213 of output and 20 of the template.
    assert outputs(outcome) == ["x" * n + "\n[output cut]" for n in (200, (400 - 243) // 2, 200)]


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("await chat.reply()\n1 / 0", "ZeroDivisionError"),
        ("await chat.reply()\nreturn 'good'", "the episode returned 'good'"),
        ("return 1", "before it asked for a reply"),
        (
            "await chat.reply(max_tokens=0)",
            "max_tokens is 0, but a reply has at least 1 (<string>, line 2)",
        ),
        ("await asyncio.gather(chat.reply(), chat.reply())", "one reply at a time"),
    ],
)
def test_an_episodes_mistake_is_its_own_error(obedient, script, error):
    bad, good = play(obedient, {"script": script}, {"script": "await chat.reply()\nreturn 1"})
    assert error in bad[1].grade.error
    assert good[1].grade.reward == 1


def test_calls_are_answered_in_order_and_every_fault_is_a_message(tool_user):
    first = call("add", left=2, right="3") + call("run", code="'é' * 2")
    faults = [
        call("subtract"),
        call("add"),
        call("add", left="two"),
        call("run_plainly", code="1 / 0"),
        call("run_plainly", code="next(iter([]))"),
        call("run", code="__import__('sys').exit(3)"),
    ]
    rows = [{"replies": [reply]} for reply in (first, "<tool_call>{</tool_call>", *faults)]
    (_, good), *bad = play(tool_user, *rows)
    assert (outputs(good), good.counts, good.last_reply, good.grade) == (
        ["5", "éé"],
        {"turns": 2, "tool_calls": 2, "tool_errors": 0},
        "Done",
        None,
    )
    causes = ["JSON", "no tool", "missing", "valid integer", "by zero", "StopIteration", "Exit: 3"]
    for (_, outcome), cause in zip(bad, causes, strict=True):
        assert cause in outputs(outcome)[0]
        assert outcome.counts == {"turns": 2, "tool_calls": 1, "tool_errors": 1}


def test_a_step_warns_only_if_all_its_tool_calls_fail(tool_user, capsys):
    rows = [{"replies": [call("run", code=code)]} for code in ("1 / 0", "1")]
    failed, worked = (Response(r, "", Grade(1.0), o) for r, o in play(tool_user, *rows))
    check_grades([Group(PROMPT, [failed, worked])], RewardMonitor())
    assert not capsys.readouterr().err
    check_grades([Group(PROMPT, [failed, failed])], RewardMonitor())
    assert "All 2 tool calls failed. The first output: {'error': 'Zero" in capsys.readouterr().err


def test_overlapping_calls_are_answered_in_the_order_in_which_they_began(obedient):
    script = (
        "calls = (await chat.reply()).tool_calls\n"
        "await asyncio.gather(*map(chat.call, calls))\nawait chat.reply()"
    )
    # The first waits until the second has run.
    first = call("run_plainly", code="signal.wait(60) and 'first'")
    calls = first + call("run", code="signal.set() or 'second'")
    ((_, outcome),) = play(obedient, {"script": script, "replies": [calls]})
    assert outputs(outcome) == ["first", "second"]


def test_content_blocks_are_their_text_and_other_results_are_printed(tool_user):
    codes = ["[{'type': 'text', 'text': t} for t in 'ab']", "[{'type': 'x'}]", "[]", "None"]
    calls = "".join(call("run", code=code) for code in codes) + call("fetch")
    picture = call("run", code="[{'type': 'image', 'image': object()}]")
    (_, good), (_, bad) = play(tool_user, {"replies": [calls]}, {"replies": [picture]})
    assert outputs(good) == ["ab", "[{'type': 'x'}]", "[]", "None", "page"]
    assert "only text is supported" in bad.grade.error


def test_a_message_that_the_template_would_drop_fails_its_episode():
    template = PLAIN.replace("in messages", "in messages if m.role != 'judge'")
    adding = "chat.add('{}', '!')\nawait chat.reply()\nreturn 1"
    scripts = [
        start + adding.format(role)
        for role in ("critic", "judge")
        for start in ("", "await chat.reply()\n")
    ]
    with agent_for(OBEDIENT[0], "reward.workers=1", template=template) as agent:
        results = play(agent, *({"script": script} for script in scripts))
    dropped = (
        "the episode cannot go on: the chat template leaves out a message with the role 'judge'"
    )
    assert [outcome.grade.error for _, outcome in results] == [None, None, dropped, dropped]


def test_the_schemas_reach_the_template(tool_user):
    schema = tool_user.data.chat_template_args["tools"][0]["function"]
    assert (schema["name"], schema["parameters"]["required"]) == ("add", ["left"])


def test_plain_tools_of_different_episodes_wait_at_the_same_time(tool_user):
    row = {"replies": [call("run_plainly", code="meeting.wait(60)")]}
    places = [int(*outputs(outcome)) for _, outcome in play(tool_user, *[row] * 20)]
    assert sorted(places) == list(range(20))


def test_a_tool_that_hangs_or_crashes_costs_only_its_own_episode():
    script = "for _ in range(3):\n  await chat.reply()\n  await asyncio.sleep(0.1)\n  {}\nreturn 1"
    good = {"script": script.format("chat.add('user', chat.seed)"), "replies": ["a", "b", "c"]}
    faults = ["os._exit(7)", "await asyncio.to_thread(time.sleep, 600)"]
    with agent_for(OBEDIENT[0], "reward.timeout_s=2") as agent:
        expected = [rollout for rollout, _ in play(agent, *[good] * 3)]
        *others, crashed, hung = play(
            agent, *[good] * 3, *({"script": script.format(f)} for f in faults)
        )
    assert [rollout for rollout, _ in others] == expected
    assert [outcome.grade.reward for _, outcome in others] == [1] * 3
    assert crashed[1].grade.error == "the episode crashed its process (exit code 7)"
    assert hung[1].grade.error == "the episode took more than 2 s (reward.timeout_s)"


def test_each_episode_has_an_environment_of_its_own():
    settings = (f"rollout.environment={AGENTS}:ScoredCounter", "data.max_prompt_tokens=99")
    with agent_for(*settings) as agent:
        rows = [{"start": n, "replies": [call("increment", step=n)] * 2} for n in (1, 10)]
        results = play(agent, *rows)
    assert [t["function"]["name"] for t in agent.data.chat_template_args["tools"]] == ["increment"]
    assert [(outputs(o), o.grade.reward) for _, o in results] == [
        (["2", "3"], 3),
        (["20", "30"], 30),
    ]
    prompt = "<|open|>user\n2+3? Start at 10.<|close|>\n<|open|>assistant\n"
    assert results[1][0].prompt_ids.tolist() == TOKENIZER.encode(prompt)


@pytest.mark.parametrize(
    ("setting", "template", "message"),
    [
        (f"episode={AGENTS}:add", PLAIN, "async def play"),
        (f"tools={AGENTS}:undescribed", PLAIN, "undescribed cannot be described"),
        (f"environment={AGENTS}:Countr", PLAIN, "no class 'Countr'.*Counter, ScoredCounter"),
        (f"episode={AGENTS}:obey", "{{ messages[-1].content }}", "cannot be extended"),
    ],
)
def test_what_cannot_work_is_refused_on_opening(setting, template, message):
    with (
        pytest.raises(UserError, match=message),
        agent_for(f"rollout.{setting}", template=template),
    ):
        pass
