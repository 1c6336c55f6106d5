"""Lists of weighted reward functions."""

from dataclasses import replace

import pytest

from megatron_fp4 import UserError, load_config
from megatron_fp4.rewards import Grade, Grader
from tests.support.grading import PROMPT, grade, open_grader, reward_file

SOURCE = """
import asyncio, functools

def digits(completions, **kwargs):
    return [len(text) if text.isdigit() else None for text in completions]

async def judged(solution_str, bonus):
    await asyncio.sleep(0)
    return {"score": bonus / len(solution_str), "correct": 0.25}

def vowels(completions, letters, **kwargs):
    return [sum(map(text.count, letters)) or None for text in completions]

BOTH = [digits, functools.partial(vowels, letters="aeiou")]
"""


@pytest.fixture
def file(tmp_path):
    return reward_file(tmp_path, SOURCE, "rewards.py").removesuffix(":score")


def test_a_list_of_rewards_of_any_form_is_summed_with_its_weights(file):
    functions = f"reward.function=[exact, {file}:digits, {file}:judged]"
    settings = [functions, "reward.weights=[2, 0.5, -1]", "reward.kwargs.bonus=4"]
    # The built-in reward compares with the extracted answer, 5.
    prompt = replace(PROMPT, ground_truth="2 + 3 #### 5")
    with Grader(load_config(None, [*settings, "reward.timeout_s=60"]).reward) as grader:
        right, wrong, empty = grade(grader, "5", "no", "", prompt=prompt)
    parts = {"exact": 1, "correct": 1, "digits": 1, "judged": 4, "judged/correct": 0.25}
    assert right == Grade(2 + 0.5 - 4, parts)
    assert wrong == Grade(-2, {"exact": 0, "correct": 0, "judged": 2, "judged/correct": 0.25})
    assert "ZeroDivisionError" in empty.error


def test_a_response_is_left_out_only_if_every_function_returns_none(file):
    with open_grader(f"{file}:BOTH", weights=[1, 10]) as grader:
        number, word, neither = grade(grader, "12", "one", "?")
    assert (number, word) == (Grade(2, {"digits": 2}), Grade(20, {"vowels": 2}))
    assert (neither.reward, neither.has_failed) == (None, False)


def test_weights_of_the_wrong_number_are_refused(file):
    with pytest.raises(UserError, match=r"has 1 numbers, but .* names 2: digits, vowels"):
        open_grader(f"{file}:BOTH", weights=[1])
