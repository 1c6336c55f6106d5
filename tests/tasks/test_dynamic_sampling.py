"""Dynamic sampling takes the first informative groups, whatever the timing and the layout."""

import sys
from concurrent.futures import Future
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_fp4 import UserError
from megatron_fp4.config.model import ParallelConfig
from megatron_fp4.data import PromptSet
from megatron_fp4.parallel import world
from megatron_fp4.rewards import Grade
from megatron_fp4.rewards.grade import LEFT_OUT
from megatron_fp4.tasks.dynamic_sampling import is_informative
from megatron_fp4.tasks.selection import Candidates, FirstInformative
from megatron_fp4.training.algorithms.grpo import train
from tests.support.resuming import repeatable_metrics
from tests.support.runs import ROOT, read_rows, run_ranks, tiny_config, write_rows

FAILED = Grade.failed("it raised")
# With two prompts a step and two more rounds, the steps need rows 0-3, 4-5, 6-11 and 12-14.
KINDS = """equal mixed broken mixed    mixed mixed
    equal equal broken equal mixed equal    mixed equal mixed"""
NEEDED = [range(4), range(4, 6), range(6, 12), range(12, 15)]
TRAINED = [[1, 3], [4, 5], [6, 10], [12, 14]]


def write_data(folder, kinds=KINDS):
    rows = [{"prompt": f"row {n}", "kind": kind} for n, kind in enumerate(kinds.split())]
    return write_rows(folder / "rows.jsonl", rows)


def trained(folder, name, *settings):
    common = (
        f"data.train={folder}/rows.jsonl",
        "data.shuffle=false",
        f"reward.function={ROOT}/tests/support/dynamic.py:by_row",
        "rollout.prompts_per_step=2",
        "rollout.max_new_tokens=3",
        "algorithm.resample_rounds=2",
        "run.steps=4",
        "run.rollouts_every=1",
    )
    train(tiny_config(f"run.dir={folder / name}", *common, *settings))
    return folder / name


def rollouts(run):
    return [read_rows(path) for path in sorted(run.glob("rollouts/*"))]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dynamic")
    write_data(folder)
    return trained(folder, "wide", "rollout.max_requests=256")


def test_a_step_trains_on_the_first_informative_groups_and_skips_no_prompt(wide):
    steps = rollouts(wide)
    assert [[row["row"] for row in step[::4]] for step in steps] == list(map(list, NEEDED))
    kept = [[row["row"] for row in step[::4] if row["advantage"] is not None] for step in steps]
    assert kept == TRAINED


def test_groups_that_were_started_in_vain_count_only_as_discarded_tokens(wide):
    metrics = read_rows(wide / "metrics.jsonl")
    assert [row["reward/errors"] for row in metrics] == [1 / 4, 0, 1 / 6, 0]
    assert [row["data/epoch"] for row in metrics] == [rows.stop / 15 for rows in NEEDED]
    tokens = [sum(len(row["response_ids"]) for row in step) for step in rollouts(wide)]
    assert [row["rollout/tokens"] for row in metrics] == tokens
    # Step 2 expects half of its groups to be informative, and step 3 needs all its candidates.
    assert metrics[1]["speed/discarded_tokens"] > 0 == metrics[2]["speed/discarded_tokens"]
    assert {row["mismatch/max_abs"] for row in metrics} == {0}


def test_results_are_the_same_at_8_requests_and_after_a_resume(wide):
    trained(wide.parent, "narrow", "rollout.max_requests=8", "run.steps=2")
    narrow = trained(wide.parent, "narrow", "rollout.max_requests=8")
    assert (repeatable_metrics(narrow), rollouts(narrow)) == (
        repeatable_metrics(wide),
        rollouts(wide),
    )


# test_mix.py has dynamic sampling on two replicas that do not step together.
LAYOUTS = {"lockstep": ("parallel.ep=2", "rollout.ep=2"), "tp": ("parallel.tp=2",)}


def test_two_ranks_keep_the_same_groups_as_one(wide):
    run_ranks(2, "tests.tasks.test_dynamic_sampling", wide.parent)
    for name in LAYOUTS:
        first, second = rollouts(wide.parent / name)
        assert first == rollouts(wide)[0]  # After an update, the weights differ by rounding.
        assert [row["row"] for row in second[::4]] == TRAINED[1]


def test_a_bad_row_is_an_error_only_in_the_step_that_needs_it(tmp_path, monkeypatch):
    def failing_at_row_3(rows, index, read=PromptSet.__getitem__):
        if index == 3:
            raise UserError("row 3 is bad")
        return read(rows, index)

    write_data(tmp_path, "mixed mixed equal mixed mixed")
    summary = PromptSet.summary

    def summary_and_then_break(rows):  # The summary checks only a sample of a large data set.
        result = summary(rows)
        monkeypatch.setattr(PromptSet, "__getitem__", failing_at_row_3)
        return result

    monkeypatch.setattr(PromptSet, "summary", summary_and_then_break)
    with pytest.raises(UserError, match="row 3 is bad"):
        trained(tmp_path, "run", "rollout.prompts_per_step=1")
    assert len(repeatable_metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize(
    ("grades", "part", "on_error", "expected"),
    [
        ([Grade(1), Grade(0)], None, "lowest", True),
        ([Grade(1), Grade(1), LEFT_OUT], None, "lowest", False),
        ([FAILED, FAILED], None, 5, False),
        ([Grade(1), FAILED], None, "lowest", True),
        ([Grade(-1), FAILED], None, "lowest", False),
        ([Grade(1), FAILED], None, "skip", False),
        ([Grade(1), FAILED], None, 1, False),
        ([Grade(0), FAILED], None, -1, True),
        ([Grade(1, {"acc": 0}), Grade(2, {"acc": 0}), FAILED], "acc", -1, False),
        ([Grade(1, {"acc": 1}), FAILED], "acc", 1, True),
    ],
)
def test_a_group_is_judged_by_its_own_grades(grades, part, on_error, expected):
    assert is_informative(grades, part, on_error) == expected


@given(st.data())
def test_the_cutoffs_do_not_depend_on_the_order_in_which_grades_arrive(data):
    world.start(ParallelConfig())
    outcome = st.sampled_from([Grade(0), Grade(1), FAILED])
    grades = data.draw(st.lists(outcome, min_size=24, max_size=24))
    groups = [range(first, first + 2) for first in range(0, 24, 2)]
    lanes = groups[::2], groups[1::2]

    def differ(found):
        return is_informative(found, None, "lowest")

    selection = FirstInformative([Candidates(lane, 2, differ, 0.9) for lane in lanes])
    started, graded = set(), set()
    while not (window := selection.window()).is_final:
        for lane, start in zip(lanes, window.starts, strict=True):
            started |= {index for group in lane for index in group if index < start}
        index, call = data.draw(st.sampled_from(sorted(started - graded))), Future()
        graded.add(index)
        selection.watch(range(index, index + 1), call)
        call.set_result([grades[index]])
    expected = set()
    for lane in lanes:
        found = [n for n, g in enumerate(lane) if [grades[i] for i in g].count(Grade(1)) == 1]
        expected.update(lane[: found[1] + 1] if len(found) > 1 else lane)
    assert selection.needed_groups() == expected


if __name__ == "__main__":
    for name, layout in LAYOUTS.items():
        trained(Path(sys.argv[1]), name, "run.steps=2", "rollout.max_requests=4", *layout)
