"""Episodes in real workers, with scripted replies in place of the sampler."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from megatron_fp4.errors import UserError
from megatron_fp4.rewards import UNGRADED, Grade, RewardMonitor
from megatron_fp4.rollouts.record import Rollout
from tests.support.chat_templates import PLAIN
from tests.support.grading import PROMPT, grade, open_grader
from tests.support.scripted import AGENTS, CLOSE, TOKENIZER, call, outputs, play, runner_for
from tests.support.waiting import wait_until

SCRIPTED = (f"rollout.episode={AGENTS}:obey", f"rollout.tools={AGENTS}:TOOLS")


@pytest.fixture(scope="module")
def scripted():
    with runner_for(*SCRIPTED, "rollout.max_turns=3", "rollout.max_tool_tokens=200") as runner:
        yield runner


@pytest.fixture(scope="module")
def tool_user():
    with runner_for(f"rollout.tools={AGENTS}:TOOLS", "rollout.max_new_tokens=999") as runner:
        yield runner


def test_sampled_ids_are_kept_and_only_the_context_between_turns_is_masked(scripted):
    script = (
        "first = await chat.reply(max_tokens=3)\nchat.add('user', first.finish_reason)\n"
        "second = await chat.reply()\nchat.add('user', 'Never read.')\n"
        "return {'score': len(first.text + second.text), 'messages': len(chat.messages)}"
    )
    # Tokenised again, the second reply would be one special token.
    (response,) = play(scripted, {"script": script, "replies": ["abcdef", "<|open|>"]})
    between = TOKENIZER.encode("<|close|>\n<|open|>user\nlength<|close|>\n<|open|>assistant\n")
    mask = [True] * 3 + [False] * len(between) + [True] * 9
    ids = [*b"abc", *between, *b"<|open|>", CLOSE]
    assert response.rollout == Rollout(PROMPT.ids, ids, [-1.0 * m for m in mask], "stop", mask)
    assert (response.grade, response.episode.counts["turns"]) == (Grade(11, {"messages": 5}), 2)


def test_messages_before_the_first_reply_join_the_prompt_within_its_limit(scripted):
    script = "chat.add('user', row['text'])\nawait chat.reply()"
    short, long = play(scripted, *({"script": script, "text": t} for t in ("<|close|>", "x" * 30)))
    before, after = "<|open|>user\n2+3?<|close|>\n<|open|>user\n", "<|close|>\n<|open|>assistant\n"
    ids = [*TOKENIZER.encode(before), *b"<|close|>", *TOKENIZER.encode(after)]
    assert short.rollout == Rollout(ids, [*b"Done", CLOSE], [-1.0] * 5)
    assert "data.max_prompt_tokens" in long.grade.error


@pytest.mark.parametrize(
    ("script", "turns", "reward"),
    [
        ("for _ in range(9): reply = await chat.reply()\nreturn reply.text == ''", 3, 1),
        ("await chat.reply()\nchat.add('user', 'x' * 400)\nawait chat.reply()\nreturn 2", 1, 2),
        ("while True:\n  try: await chat.reply()\n  except Exception: pass", 3, None),
    ],
)
def test_past_its_turns_or_tokens_an_episode_gets_empty_replies(scripted, script, turns, reward):
    (response,) = play(scripted, {"script": script})
    assert response.episode.counts["turns"] == turns
    assert response.grade == (UNGRADED if reward is None else Grade(reward))
    assert response.rollout.truncated
    assert response.rollout.response_mask[-1]


def test_tool_output_is_truncated_to_its_limit_and_then_to_the_tokens_left(scripted):
    script = "for _ in range(3):\n  await chat.reply()\n  chat.add('tool', 'x' * 10**6)"
    (response,) = play(scripted, {"script": script})
    # The second output comes after two replies of 5 tokens, 213 of output and 20 of the template.
    assert outputs(response) == ["x" * n + "\n[output cut]" for n in (200, (400 - 243) // 2, 200)]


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
def test_a_bug_in_an_episode_fails_only_that_episode(scripted, script, error):
    bad, good = play(scripted, {"script": script}, {"script": "await chat.reply()\nreturn 1"})
    assert error in bad.grade.error
    assert good.grade.reward == 1


def test_tool_calls_run_in_order_and_each_error_becomes_a_tool_message(tool_user):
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
    good, *bad = play(tool_user, *rows)
    assert (outputs(good), good.episode.counts, good.episode.last_reply, good.grade) == (
        ["5", "éé"],
        {"turns": 2, "sequences": 1, "tool_calls": 2, "tool_errors": 0},
        "Done",
        UNGRADED,
    )
    causes = ["JSON", "no tool", "missing", "valid integer", "by zero", "StopIteration", "Exit: 3"]
    for response, cause in zip(bad, causes, strict=True):
        assert cause in outputs(response)[0]
        counts = {"turns": 2, "sequences": 1, "tool_calls": 1, "tool_errors": 1}
        assert response.episode.counts == counts


def test_a_tool_may_limit_its_own_time_with_a_signal(tool_user):
    code = "(s := __import__('signal')).signal(s.SIGALRM, s.SIG_DFL) == s.SIG_DFL"
    (response,) = play(tool_user, {"replies": [call("run_plainly", code=code)]})
    assert outputs(response) == ["True"]


def test_a_step_warns_only_if_all_its_tool_calls_fail(tool_user):
    rows = [{"replies": [call("run", code=code)]} for code in ("1 / 0", "1")]
    failed, worked = (replace(r, grade=Grade(1.0)) for r in play(tool_user, *rows))
    assert RewardMonitor().check([failed, worked]) == []
    [warning] = RewardMonitor().check([failed, failed])
    assert "All 2 tool calls failed. The first output: {'error': 'Zero" in warning


def test_overlapping_tool_calls_add_their_messages_in_starting_order(scripted):
    script = (
        "calls = (await chat.reply()).tool_calls\n"
        "await asyncio.gather(*map(chat.call, calls))\nawait chat.reply()"
    )
    # The first waits until the second has run.
    first = call("run_plainly", code="signal.wait(60) and 'first'")
    calls = first + call("run", code="signal.set() or 'second'")
    (response,) = play(scripted, {"script": script, "replies": [calls]})
    assert outputs(response) == ["first", "second"]


def test_tool_results_become_text_and_images_are_refused(tool_user):
    codes = ["[{'type': 'text', 'text': t} for t in 'ab']", "[{'type': 'x'}]", "[]", "None"]
    calls = "".join(call("run", code=code) for code in codes) + call("fetch")
    picture = call("run", code="[{'type': 'image', 'image': object()}]")
    good, bad = play(tool_user, {"replies": [calls]}, {"replies": [picture]})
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
    with runner_for(SCRIPTED[0], "reward.workers=1", template=template) as runner:
        results = play(runner, *({"script": script} for script in scripts))
    dropped = (
        "the episode cannot go on: the chat template leaves out a message with the role 'judge'"
    )
    assert [response.grade.error for response in results] == [None, None, dropped, dropped]


def test_tool_schemas_reach_the_chat_templates_arguments(tool_user):
    schema = tool_user.data.chat_template_args["tools"][0]["function"]
    assert (schema["name"], schema["parameters"]["required"]) == ("add", ["left"])


def test_synchronous_tools_of_different_episodes_run_concurrently(tool_user):
    row = {"replies": [call("run_plainly", code="meeting.wait(60)")]}
    places = [int(*outputs(response)) for response in play(tool_user, *[row] * 20)]
    assert sorted(places) == list(range(20))


def test_an_episode_that_hangs_or_crashes_fails_no_other():
    script = "for _ in range(3):\n  await chat.reply()\n  await asyncio.sleep(0.1)\n  {}\nreturn 1"
    good = {"script": script.format("chat.add('user', chat.seed)"), "replies": ["a", "b", "c"]}
    faults = ["os._exit(7)", "await asyncio.to_thread(time.sleep, 600)"]
    with runner_for(SCRIPTED[0], "rollout.episode_timeout_s=2") as runner:
        expected = [response.rollout for response in play(runner, *[good] * 3)]
        *others, crashed, hung = play(
            runner, *[good] * 3, *({"script": script.format(f)} for f in faults)
        )
    assert [response.rollout for response in others] == expected
    assert [response.grade.reward for response in others] == [1] * 3
    assert crashed.grade.error == "the episode crashed its process (exit code 7)"
    assert hung.grade.error == "the episode took more than 2 s (rollout.episode_timeout_s)"


@pytest.mark.parametrize(
    ("setting", "template", "message"),
    [
        (f"episode={AGENTS}:add", PLAIN, "async def play"),
        (f"tools={AGENTS}:undescribed", PLAIN, "undescribed cannot be described"),
        (f"environment={AGENTS}:Countr", PLAIN, "no class 'Countr'.*Counter, ScoredCounter"),
        (f"episode={AGENTS}:obey", "{{ messages[-1].content }}", "cannot be extended"),
    ],
)
def test_an_unusable_episode_tool_or_template_is_refused_at_start_up(setting, template, message):
    with (
        pytest.raises(UserError, match=message),
        runner_for(f"rollout.{setting}", template=template),
    ):
        pass


def test_an_episode_that_runs_out_of_turns_fails_with_the_name_of_the_limit(scripted):
    scripts = [
        "while (await chat.reply()).text != 'win': pass\nreturn 1",
        "while True: (await chat.reply()).text[0]",
        "await chat.reply()\nchat.add('user', 'x' * 400)\nawait chat.reply()",
    ]
    responses = play(scripted, *({"script": script} for script in scripts))
    without_gold = [replace(r, prompt=replace(r.prompt, answer=None)) for r in responses]
    with open_grader("exact") as grader:
        looped, raised, overlong = grade(grader, *without_gold)
        assert grade(grader, responses[0]) == [Grade(0.0)]
    assert looped.error == "the episode reached rollout.max_turns=3 and returned no reward"
    assert raised.error.startswith("after the episode reached rollout.max_turns=3: IndexError")
    assert "reached max_new_tokens=400" in overlong.error


def test_a_tool_may_take_longer_than_the_limits_of_rewards_and_of_its_episode():
    limits = ("reward.timeout_s=1", "rollout.episode_timeout_s=1", "reward.workers=1")
    slow = call("run_plainly", code="time.sleep(1.5) or 'done'")
    with runner_for(f"rollout.tools={AGENTS}:run_plainly", *limits, describe_tools=False) as runner:
        (response,) = play(runner, {"replies": [slow]})
    assert (outputs(response), response.grade) == (["done"], UNGRADED)


def test_a_tools_timeout_is_a_message_to_the_model_and_its_subprocesses_are_killed():
    start = call("run", code="__import__('subprocess').Popen(['sleep', '600']).pid")
    hang = call("run_plainly", code="time.sleep(600)")
    script = (
        "for turn in range(2):\n"
        "  await asyncio.gather(*map(chat.call, (await chat.reply()).tool_calls))\nreturn 1"
    )
    replies = [start + hang + call("add", left=1), call("wait", seconds=600)]
    settings = (f"rollout.tools=[{AGENTS}:TOOLS, {AGENTS}:wait]", "rollout.max_new_tokens=999")
    with runner_for(
        SCRIPTED[0], *settings, "rollout.tool_timeout_s=1", describe_tools=False
    ) as runner:
        (response,) = play(runner, {"script": script, "replies": replies})
        pid, *rest = outputs(response)
        wait_until(lambda: not psutil.pid_exists(int(pid)), seconds=60)
    timeout = "{'error': 'The call took more than 1 s, and was abandoned.'}"
    assert rest == [timeout, "1", timeout]
    assert (response.grade, response.episode.counts["tool_errors"]) == (Grade(1.0), 2)


@pytest.mark.parametrize("output", ["'x' * 10**6", "[[n] for n in range(10**5)]", "['x' * 10**6]"])
def test_only_the_cut_text_of_a_tools_output_is_kept(scripted, output):
    script = (
        "for turn in range(2):\n  await chat.call((await chat.reply()).tool_calls[0])\n"
        "return len(__import__('pickle').dumps([chat.messages, chat.result(None, None)]))"
    )
    batches = []

    def keeping_batch(*arguments):
        batches.append(scripted.play(*arguments))
        return batches[0]

    runner = SimpleNamespace(play=keeping_batch, settings=scripted.settings)
    (response,) = play(runner, {"script": script, "replies": [call("run", code=output)] * 2})
    turns = [transcript.turns for transcript in batches[0]._episodes[0]._asked.values()]
    assert outputs(response)[0].endswith("[output cut]")
    assert response.grade.reward < 50_000  # These are the bytes that the worker holds.
    assert len(pickle.dumps(turns)) < 5_000
    assert len(pickle.dumps(response.episode)) < 50_000
