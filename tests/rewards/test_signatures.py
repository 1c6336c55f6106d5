from dataclasses import replace

import psutil
import pytest

from megatron_fp4.errors import UserError
from megatron_fp4.rewards import Grade
from tests.support.grading import PROMPT, grade, open_grader, response_to, reward_file

RIGHT_THEN_WRONG = [Grade(1.0), Grade(0.0)]


@pytest.mark.parametrize(
    "source",
    [
        "def score(ground_truth, solution_str, **rest): return solution_str == ground_truth",
        "def score(source, text, gold, info): return text == gold",
        "def score(source, text, gold, row): return text == gold and row == {'level': 2}",
        "def score(data_source, solution_str, gold=None, info=None): return solution_str == gold",
        "async def score(source, text, gold, info): return text == gold",
        "from neighbour import score",
        "from .neighbour import score",
        "def score(solution_str, ground_truth, method=1, weight=1):\n"
        "    return solution_str == ground_truth and method == weight == 1",
        "def score(data_sources, solution_strs, ground_truths, extra_infos):\n"
        "    return [a == b for a, b in zip(solution_strs, ground_truths)]",
        "def score(prompts, completions, **columns):\n"
        "    assert prompts == ['2+3?'] * 2 and 'completion_ids' in columns\n"
        "    return [a == b for a, b in zip(completions, columns['solution'])]",
        "def score(prompts, **columns): return [c == '5' for c in columns['completions']]",
        "async def score(completions, solution, log_extra=None, **rest):\n"
        "    return [a == b for a, b in zip(completions, solution)]",
    ],
)
def test_verl_and_trl_reward_signatures_are_accepted(source, tmp_path):
    (tmp_path / "neighbour.py").write_text("def score(a, b, c, d): return b == c")
    with open_grader(reward_file(tmp_path, source)) as grader:
        grader.check_columns(PROMPT)
        assert grade(grader, "5", "6") == RIGHT_THEN_WRONG


def test_a_function_in_a_package_is_found_by_module_and_by_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reward_file(tmp_path, "GOLD = '5'", "team/__init__.py")
    source = "from .. import GOLD\ndef score(solution_str): return solution_str == GOLD"
    for spec in (reward_file(tmp_path, source, "team/rules/sums.py"), "team.rules.sums:score"):
        with open_grader(spec) as grader:
            assert grade(grader, "5", "6") == RIGHT_THEN_WRONG


def test_a_reward_file_shadows_no_module_and_imports_no_unused_parent_package(tmp_path):
    reward_file(tmp_path, "import absent_module", "__init__.py")
    source = "import math\ndef score(solution_str): return math.sqrt(int(solution_str))"
    with open_grader(reward_file(tmp_path, source, "math.py")) as grader:
        assert grade(grader, "9") == [Grade(3.0)]


def test_a_reward_gets_the_optional_arguments_it_names_and_reward_kwargs(tmp_path):
    source = f"""
def score(solution_str, prompt, messages, row, response_ids, num_tokens, finish_reason, scale):
    assert (prompt, messages, row) == {(PROMPT.text, PROMPT.messages, PROMPT.row)}
    assert (solution_str, response_ids, finish_reason) == ("ab", [7, 8], "length")
    return scale * num_tokens
"""
    with open_grader(reward_file(tmp_path, source), kwargs={"scale": 1.5}) as grader:
        assert grade(grader, response_to(PROMPT, "ab", [7, 8], "length")) == [Grade(3.0)]


def test_a_trl_reward_gets_messages_and_none_leaves_a_response_ungraded(tmp_path):
    source = """
def score(prompts, completions, **rest):
    assert prompts[0] == [{"role": "user", "content": "2+3?"}]
    return [int(c[0]["content"]) or None for c in completions]
"""
    with open_grader(reward_file(tmp_path, source)) as grader:
        graded, passed = grade(grader, "4", "0", prompt=replace(PROMPT, raw_prompt=PROMPT.messages))
    assert graded == Grade(4.0)
    assert "returned None" in passed.error
    assert not passed.has_failed


@pytest.mark.parametrize(
    "source", ["def score(solution_str): pass", "def score(solution_strs): return [None]"]
)
def test_none_from_a_verl_reward_is_a_failure(source, tmp_path):
    with open_grader(reward_file(tmp_path, source)) as grader:
        assert grade(grader, "5")[0].has_failed


def test_a_reward_that_takes_environments_is_refused_in_a_run_without_them(tmp_path):
    grader = open_grader(reward_file(tmp_path, "def score(environments, **kwargs): ..."))
    with grader, pytest.raises(UserError, match=r"takes environments\. Set rollout\.environment"):
        grader.check_columns(PROMPT)


def test_a_batched_result_of_the_wrong_length_fails_every_response(tmp_path):
    with open_grader(reward_file(tmp_path, "def score(completions): return [1]")) as grader:
        assert all("not a list of 2" in failed.error for failed in grade(grader, "5", "6"))


def test_a_row_without_a_required_column_is_refused_with_its_line(tmp_path):
    grader = open_grader(reward_file(tmp_path, "def score(completions, tests): ..."))
    with grader, pytest.raises(UserError, match=r"sums\.jsonl, line 1: .* takes tests"):
        grader.check_columns(PROMPT)


def test_a_required_column_missing_from_a_later_row_is_passed_as_none(tmp_path):
    source = "def score(completions, hint): return [h is None for h in hint]"
    with open_grader(reward_file(tmp_path, source)) as grader:
        assert grade(grader, "5") == [Grade(1.0)]


@pytest.mark.parametrize(
    ("source", "kwargs", "cause"),
    [
        ("def reward(): ...", {}, "no function 'score'.*reward"),
        ("def score(response, answer): ...", {}, "Change it to take"),
        ("def score(solution_str, ground_truth, method): ...", {}, "Change it to take"),
        ("def score(solution_strs, labels): ...", {}, "Change it to take"),
        ("def score(solution_str): ...", {"scale": 2}, r"not take scale from reward\.kwargs"),
        ("\nimport absent_module", {}, "absent_module.*line 2"),
        ("def score(:", {}, "SyntaxError.*line 1"),
        ("import os; os._exit(1)", {}, "Loading .* crashed"),
    ],
)
def test_a_bad_function_is_refused_on_construction(source, kwargs, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        open_grader(reward_file(tmp_path, source), kwargs=kwargs)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [("maht", "math, exact"), ("no.py:f", "not exist"), ("no.such:f", "No module named 'no'")],
)
def test_an_unknown_function_is_refused_and_leaves_no_process(spec, cause):
    before = set(psutil.Process().children())
    with pytest.raises(UserError, match=cause):
        open_grader(spec, workers=2)
    assert set(psutil.Process().children()) <= before
