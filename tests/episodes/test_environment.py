"""The life of an environment: built once, reset for each episode, and closed at the end."""

import pytest

from megatron_fp4 import UserError
from megatron_fp4.rewards import Grade
from megatron_fp4.rollouts.record import Request
from megatron_fp4.training.algorithms.grpo import train
from tests.support.grading import PROMPT, reward_file
from tests.support.runs import ROOT, tiny_config
from tests.support.scripted import AGENTS, TOKENIZER, call, outputs, play, runner_for
from tests.support.waiting import wait_until

SESSIONS = f"rollout.environment={ROOT}/tests/support/sessions.py"


@pytest.fixture
def sessions(tmp_path, monkeypatch):
    """Return a function that lists the sessions which have logged an event, with repeats."""
    log = tmp_path / "sessions.log"
    monkeypatch.setenv("SESSION_LOG", str(log))
    return lambda event: sorted(
        line.split()[1] for line in log.read_text().splitlines() if line.startswith(event)
    )


def tool_names(runner):
    return [tool["function"]["name"] for tool in runner.data.chat_template_args["tools"]]


def test_each_episode_has_an_environment_of_its_own():
    settings = (f"rollout.environment={AGENTS}:ScoredCounter", "data.max_prompt_tokens=99")
    with runner_for(*settings) as runner:
        rows = [{"start": n, "replies": [call("increment", step=n)] * 2} for n in (1, 10)]
        results = play(runner, *rows)
    assert [t["function"]["name"] for t in runner.data.chat_template_args["tools"]] == ["increment"]
    assert [(outputs(o), o.grade.reward) for o in results] == [
        (["2", "3"], 3),
        (["20", "30"], 30),
    ]
    prompt = "<|open|>user\n2+3? Start at 10.<|close|>\n<|open|>assistant\n"
    assert results[1].rollout.prompt_ids.tolist() == TOKENIZER.encode(prompt)


def test_environments_are_reused_and_closed_and_static_methods_are_tools(sessions):
    row = {"replies": [call("name") + call("rules")]}
    with runner_for(f"{SESSIONS}:Session", "reward.workers=2") as runner:
        steps = [play(runner, *[row] * 4) for _ in range(3)]
        assert len(sessions("close")) == 1  # This one only served to describe the tools.
    assert tool_names(runner) == ["name", "rules"]
    assert {outputs(response)[1] for step in steps for response in step} == {"none"}
    assert len({outputs(response)[0] for step in steps for response in step}) <= 4
    assert len(sessions("reset")) == 12
    assert sessions("close") == sessions("open")


def test_an_environment_with_a_fault_is_closed_and_harms_no_later_episode(sessions):
    limits = ("rollout.tool_timeout_s=1", "rollout.episode_timeout_s=2")
    rows = [{"fault": fault} for fault in ("reset", "raise", "hang", "drop")]
    rows.append({"replies": [call("name", delay=600)]})
    with runner_for(f"{SESSIONS}:AsyncSession", *limits, describe_tools=False) as runner:
        errors = []
        for row in rows:
            errors.append(play(runner, row)[0].grade.error)
            (later,) = play(runner, {"replies": [call("name")]})
            assert (later.grade, later.episode.counts["tool_errors"]) == (Grade(1.0), 0)
            assert len(sessions("open")) == len(sessions("close")) + 1
    causes = [error and error.split()[0] for error in errors]
    assert causes == ["ConnectionError:", "AssertionError:", "the", None, None]
    assert "rollout.episode_timeout_s" in errors[2]
    assert sessions("close") == sessions("open")


def test_environments_in_use_are_closed_when_the_trainer_fails_in_mid_rollout(sessions):
    opened = runner_for(f"{SESSIONS}:CollectedSession", describe_tools=False)
    with pytest.raises(MemoryError), opened as runner:
        (response,) = play(runner, {"replies": [call("close", door="front")]})
        batch = runner.play([PROMPT] * 3, [Request(PROMPT.ids, 0)] * 3, runner.settings)
        for index in range(3):
            batch.start(index)
        wait_until(lambda: len(sessions("reset")) == 4, seconds=60)
        raise MemoryError
    assert outputs(response) == ["front"]
    assert sessions("close") == sessions("open")


def test_aborted_episodes_end_without_an_event_and_release_their_environments(sessions):
    with runner_for(f"{SESSIONS}:Session", describe_tools=False) as runner:
        batch = runner.play([PROMPT] * 3, [Request(PROMPT.ids, 0)] * 3, runner.settings)
        batch.start(0)
        assert [index for index, _ in batch.poll(60)] == [0]  # It now waits for its turn.
        batch.start(1)
        wait_until(lambda: len(sessions("reset")) == 2, seconds=60)
        batch.start(2)
        batch.abort({0, 1, 2})
        wait_until(lambda: len(sessions("reward")) == 3, seconds=60)
        play(runner, {})
        assert len(sessions("open")) <= 3
        assert batch.poll(0) == []
    assert sessions("close") == sessions("open")


def test_a_run_that_stops_on_a_broken_reward_has_reused_and_closed_its_sessions(sessions, tmp_path):
    source = """
calls = iter(range(3))
def score(environments, **kwargs):
    next(calls)
    return [environment.fault is None for environment in environments]
"""
    settings = (f"reward.function={reward_file(tmp_path, source)}", f"run.dir={tmp_path / 'run'}")
    with pytest.raises(UserError, match="last 3 steps"):
        train(tiny_config(f"{SESSIONS}:Session", *settings))
    assert len(sessions("reset")) == 4 * 12
    assert len(sessions("open")) <= 1 + 12
    assert sessions("close") == sessions("open")
