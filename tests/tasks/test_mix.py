"""Several tasks in one run: their shares, limits, metrics and positions."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_fp4.parallel import world
from megatron_fp4.run.progress import DataProgress, Progress
from megatron_fp4.run.resume import Start, progress_in
from megatron_fp4.tasks.mix import Shares
from megatron_fp4.training.algorithms.grpo import train
from tests.support.episodes import AGENTS
from tests.support.resuming import assert_same_run
from tests.support.runs import ROOT, read_rows, run_ranks, tiny_config, write_rows

BY_ROW = f"{ROOT}/tests/support/dynamic.py:by_row"


def write_data(folder):
    kinds = ["equal", "mixed", "mixed", "equal", "mixed"]
    write_rows(folder / "sums.jsonl", [{"prompt": "sum", "kind": kind} for kind in kinds])
    write_rows(folder / "talk.jsonl", [{"prompt": f"talk {n}", "label": "1"} for n in range(20)])


def mix_config(folder, name, *settings):
    """Two prompts a step: 1.5 of `sums`, in single turns, and 0.5 of `talk`, in episodes."""
    tasks = {
        "sums": {
            "weight": 3,
            "data": {"train": f"{folder}/sums.jsonl", "eval": f"{folder}/sums.jsonl"},
            "reward": {"function": BY_ROW},
            "rollout": {"max_new_tokens": 2},
            "eval": {"max_prompts": 1},
        },
        "talk": {
            "data": {"train": f"{folder}/talk.jsonl"},
            "rollout": {"episode": f"{AGENTS}:converse", "max_new_tokens": 30, "group_size": 2},
        },
    }
    common = ("rollout.prompts_per_step=2", "data.shuffle=false", "algorithm.resample_rounds=2")
    run = (f"run.dir={folder / name}", "run.steps=4", "run.rollouts_every=1", "eval.at_start=true")
    return tiny_config(f"tasks={json.dumps(tasks)}", *common, *run, *settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on two ranks. Beside it is `resumed`, which rank 1's callback stopped after step 2."""
    folder = tmp_path_factory.mktemp("mix")
    write_data(folder)
    (folder / "stderr").write_text(run_ranks(2, "tests.tasks.test_mix", folder).stderr)
    return folder / "whole"


def rollouts(run):
    return [read_rows(path) for path in sorted(run.glob("rollouts/*"))]


def groups(rows, task):
    return list({row["group"]: row for row in rows if row["task"] == task}.values())


def test_each_task_keeps_its_share_and_its_place_in_its_data_under_dynamic_sampling(run):
    steps = rollouts(run)
    kept = [[row for row in step if row["advantage"] is not None] for step in steps]
    shares = [(len(groups(step, "sums")), len(groups(step, "talk"))) for step in kept]
    assert sorted(shares[:2]) == sorted(shares[2:]) == [(1, 1), (2, 0)]
    assert [row["row"] for step in kept for row in groups(step, "sums")] == [1, 2, 4] * 2
    assert [row["row"] for step in steps for row in groups(step, "sums")] == [0, 1, 2, 3, 4] * 2
    talked = [row["row"] for step in steps for row in groups(step, "talk")]
    assert talked == list(range(len(talked)))
    last = read_rows(run / "metrics.jsonl")[-1]
    assert (last["tasks/sums/data/epoch"], last["data/epoch"]) == (2, (10 + len(talked)) / 25)


def test_each_task_has_its_own_limits_and_metrics(run):
    baseline, *metrics = read_rows(run / "metrics.jsonl")
    for row, step in zip(metrics, rollouts(run), strict=True):
        assert row["mismatch/max_abs"] == 0 < row["train/grad_norm"]
        assert row["reward/mean"] == fmean(r["reward"] for r in step)
        for task in {r["task"] for r in step}:
            own = [r for r in step if r["task"] == task]
            assert row[f"tasks/{task}/reward/mean"] == fmean(r["reward"] for r in own)
            assert len(own) == len(groups(step, task)) * {"sums": 4, "talk": 2}[task]
            assert (f"tasks/{task}/rollout/turns" in row) == (task == "talk")
            assert (row[f"tasks/{task}/rollout/length_max"] > 2) == (task == "talk")
        assert row["tasks/sums/prompts"] + row.get("tasks/talk/prompts", 0) == 2
    assert (baseline["step"], baseline["tasks/sums/eval/sums/length"]) == (0, 2)
    assert baseline["tasks/sums/eval/sums/avg@1"] == baseline["eval/sums/avg@1"] == 1
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert len(events.Scalars("tasks/talk/reward/mean")) == 2
    assert {row["task"] for row in read_rows(run / "samples.jsonl")} == {"sums", "talk"}


def test_a_mix_that_a_callback_stopped_resumes_exactly(run):
    resumed = run.parent / "resumed"
    saved = sorted(path.name for path in resumed.glob("checkpoints/*"))
    assert saved == ["step-000002", "step-000004"]
    assert_same_run(resumed, run, steps=4)
    assert rollouts(resumed) == rollouts(run)
    called = read_rows(run.parent / "called-0.jsonl")
    assert called == read_rows(resumed / "metrics.jsonl")[1:3]


def test_a_steps_line_has_each_tasks_reward_and_the_time_left(run):
    line = r"(?m)^step 1  reward .* tasks/sums/reward/mean [\d.]+ .* \d:\d\d:\d\d left$"
    assert re.search(line, (run.parent / "stderr").read_text())


@given(
    st.dictionaries(st.sampled_from("abcde"), st.sampled_from([0.01, 0.1, 1, 2.5, 7]), min_size=1),
    st.integers(1, 20),
)
def test_every_step_has_each_tasks_share_and_remainders_do_not_add_up(weights, prompts):
    shares, totals = Shares(weights, prompts, seed=0), Counter()
    for step in range(1, 31):
        counts = Counter(order := shares.order(step))
        totals += counts
        assert len(order) == prompts
        for name, weight in weights.items():
            share = prompts * weight / sum(weights.values())
            assert abs(counts[name] - share) < 1
            assert abs(totals[name] - step * share) < 1.5
    assert Shares(dict(reversed(weights.items())), prompts, seed=0).order(30) == order


def test_the_order_within_a_step_follows_the_seed():
    orders = {"".join(Shares({"a": 1, "b": 1}, 16, seed).order(1)) for seed in range(4)}
    assert len(orders) == 4


def test_a_task_keeps_its_position_by_its_name_or_else_by_its_rows():
    config = tiny_config("tasks={same: {}, renamed: {}, new: {}}")
    saved = Progress(command="train", origin=config.model, seed=0).with_data(
        {
            "": DataProgress(position=7, fingerprint="a"),
            "same": DataProgress(position=3, fingerprint="b"),
        }
    )
    rows = {
        name: SimpleNamespace(fingerprint=fingerprint, revisions={})
        for name, fingerprint in (("same", "b"), ("renamed", "a"), ("new", "b"))
    }
    data = progress_in(rows, config, Start(None, saved)).data
    assert [data[name].position for name in rows] == [3, 7, 0]


if __name__ == "__main__":
    folder, called = Path(sys.argv[1]), []

    def stop_after_two(metrics):
        called.append(metrics)
        return world.rank() == 1 and metrics["step"] == 2

    train(mix_config(folder, "whole"))
    train(mix_config(folder, "resumed"), stop_after_two)
    write_rows(folder / f"called-{world.rank()}.jsonl", called)
    train(mix_config(folder, "resumed"))
