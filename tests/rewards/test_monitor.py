from dataclasses import replace

import pytest

from megatron_fp4.data import Prompt
from megatron_fp4.errors import UserError
from megatron_fp4.rewards import Grade, RewardMonitor
from tests.support.grading import grade, open_grader, response_to

PROMPT = Prompt(0, [1], "6*7?", "42", None, "sums", {})
RIGHT, WRONG, FAILED = Grade(1.0), Grade(0.0), Grade.failed("KeyError: 'tests'")


def step(monitor, *grades):
    return monitor.check([replace(response_to(PROMPT, "forty-two"), grade=g) for g in grades])


def test_errors_are_counted_apart_from_wrong_answers():
    [warning] = step(RewardMonitor(), RIGHT, WRONG, WRONG, FAILED)
    assert "1 of 4" in warning
    assert "KeyError: 'tests'" in warning


def test_a_reward_that_has_only_ever_failed_stops_the_run():
    monitor = RewardMonitor()
    assert step(monitor) == []
    with pytest.raises(UserError, match="KeyError"):
        step(monitor, FAILED, FAILED)


def test_a_reward_that_has_worked_stops_the_run_after_three_failed_steps_in_a_row():
    monitor = RewardMonitor()
    for result in [RIGHT, FAILED, FAILED, RIGHT, FAILED, FAILED]:
        step(monitor, result)
    with pytest.raises(UserError, match="last 3 steps"):
        step(monitor, FAILED)


def test_steps_of_zero_reward_warn_periodically_with_a_response_and_its_gold_answer():
    monitor = RewardMonitor()
    warnings = [step(monitor, first, WRONG) for first in [WRONG, WRONG, RIGHT] + [WRONG] * 25]
    assert [number for number, warned in enumerate(warnings, 1) if warned] == [6, 26]
    assert "Response: 'forty-two'\n  Gold answer: '42'" in warnings[5][0]


def test_a_step_in_which_most_responses_mark_no_answer_says_what_to_add_to_the_prompt():
    prose, wrong = response_to(PROMPT, "She has 42 pens."), response_to(PROMPT, r"\boxed{41}")
    cut = response_to(PROMPT, "She has", finish_reason="length")
    with open_grader("math") as grader:
        prose, wrong, cut = (replace(r, grade=grade(grader, r)[0]) for r in (prose, wrong, cut))
    [warning] = RewardMonitor().check([prose, prose, wrong])
    assert "2 of 3" in warning
    assert r"data.system_prompt='Put your final answer in \boxed{}.'" in warning
    assert RewardMonitor().check([prose, wrong, cut]) == []
