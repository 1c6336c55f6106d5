import runpy
import threading
from dataclasses import replace

import pytest

from megatron_fp4 import load_config
from megatron_fp4.rewards import Grade, Grader
from tests.support.grading import PROMPT, grade, open_grader
from tests.support.runs import ROOT
from tools.bench_rewards import loopback_judge


def test_the_shaped_reward_reports_its_parts_and_pays_nothing_for_unfinished_thinking():
    thinking = replace(PROMPT, text="2+3?<think>\n")
    with open_grader(f"{ROOT}/examples/custom_reward.py:compute_score") as grader:
        assert grade(grader, "Answer: 5", r"\boxed{6}") == [
            Grade(0.9, {"correct": 1.0, "boxed": 0.0}),
            Grade(0.1, {"correct": 0.0, "boxed": 1.0}),
        ]
        assert grade(grader, r"\boxed{5}", r"\boxed{4}</think>\boxed{5}", prompt=thinking) == [
            Grade(0.0, {"correct": 0.0, "boxed": 0.0}),
            Grade(1.0, {"correct": 1.0, "boxed": 1.0}),
        ]


def test_the_judge_reward_makes_concurrent_requests_through_one_client():
    everyone = threading.Barrier(16)

    def verdict(case):
        everyone.wait(60)
        if case["response"] == "?":
            return "I cannot tell."
        return "It is **CORRECT**." if case["response"] == case["reference"] else "INCORRECT"

    with loopback_judge(verdict) as settings:
        config = load_config(None, [*settings, "reward.workers=1", "reward.timeout_s=120"])
        with Grader(config.reward) as grader:
            *judged, unsure = grade(grader, *["5", "6"] * 15, "5", "?")
    right, wrong = Grade(1.0, {"correct": 1.0}), Grade(0.0, {"correct": 0.0})
    assert judged == [*[right, wrong] * 15, right]
    assert "gave no verdict" in unsure.error


def test_the_unit_test_reward_pays_only_code_that_passes_within_its_limits():
    prompt = replace(PROMPT, row={"tests": "assert add(2, 3) == 5"})
    codes = [
        "def add(a, b): return a + b",
        "def add(a, b): return a - b",
        "import sys; sys.exit(0)",
        "while True: pass",
        "data = bytearray(2**32); add = int.__add__",
    ]
    responses = [f"```\nadd = 0\n```\nBetter:\n```python\n{code}\n```" for code in codes]
    spec = f"{ROOT}/examples/unit_test_reward.py:compute_score"
    with open_grader(spec, kwargs={"seconds": 2}) as grader:
        grades = grade(grader, *responses, "It is a + b.", prompt=prompt)
    assert [(g.reward, g.error) for g in grades] == [(1.0, None), *[(0.0, None)] * 5]
    assert [g.parts["has_code"] for g in grades] == [1, 1, 1, 1, 1, 0]


def test_the_calculator_is_exact_and_runs_no_code():
    calculator = runpy.run_path(f"{ROOT}/examples/calculator.py")["calculator"]
    sums = ("0.1 + 0.2", " -(7 - 1) / 4", "99999999999 * 99999999999")
    assert list(map(calculator, sums)) == ["0.3", "-1.5", "9999999999800000000001"]
    with pytest.raises(ValueError, match="only numbers"):
        calculator("len('code')")
