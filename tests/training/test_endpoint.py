"""Agents that use the `openai` client, trained and sampled with a tiny model."""

from itertools import accumulate
from statistics import fmean, stdev

import pytest

from megatron_fp4.diagnostics.align.command import align
from megatron_fp4.training.algorithms.grpo import train
from megatron_fp4.training.offline import generate_file, score_file
from tests.support.episodes import API_AGENTS, DELEGATING
from tests.support.runs import read_rows, tiny_config, write_rows


def train_in(folder, rows, *settings):
    """Return the metrics of each step, and the rollouts of the last."""
    data = write_rows(folder.with_suffix(".jsonl"), rows)
    train(tiny_config(f"data.train={data}", f"run.dir={folder}", "run.rollouts_every=1", *settings))
    return read_rows(folder / "metrics.jsonl"), read_rows(max(folder.glob("rollouts/*.jsonl")))


@pytest.fixture(scope="module")
def delegated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endpoint") / "run"
    rows = [{"prompt": f"{n}?"} for n in range(3)]
    return train_in(folder, rows, *DELEGATING, "run.steps=2", "algorithm.average=sequence")


def test_an_agent_of_the_openai_client_trains_with_no_mismatch(delegated):
    metrics, rows = delegated
    assert [(m["mismatch/max_abs"], m["reward/errors"]) for m in metrics] == [(0, 0)] * 2
    assert all(m["train/grad_norm"] > 0 for m in metrics)
    sampled = sum(sum(row["response_mask"]) for row in rows)
    assert metrics[-1]["mismatch/tokens"] == metrics[-1]["rollout/tokens"] == sampled
    assert metrics[-1]["rollout/sequences"] == len(rows) / 12


def test_an_episode_counts_once_in_its_group_and_in_the_loss(delegated):
    metrics, rows = delegated
    episodes = [row for row in rows if row["sequence"] == 0]
    assert {row["sequences"] for row in episodes} == {3, 4, 5}
    assert metrics[-1]["reward/mean"] == fmean(row["reward"] for row in episodes)
    for row, count in zip(rows, accumulate(row["sequence"] == 0 for row in rows), strict=True):
        rewards = [other["reward"] for other in episodes if other["group"] == row["group"]]
        advantage = (episodes[count - 1]["reward"] - fmean(rewards)) / stdev(rewards)
        assert (len(rewards), row["advantage"]) == (4, pytest.approx(advantage, abs=1e-3))
    # At a ratio of 1 the loss is minus the mean advantage, which is 0 over episodes but not rows.
    assert abs(metrics[-1]["train/loss"]) < 1e-6 < 1e-2 < abs(fmean(r["advantage"] for r in rows))


def test_an_episode_that_only_appends_has_the_loss_of_the_same_tokens_through_chat_reply(tmp_path):
    def run(through):
        settings = (f"rollout.episode={API_AGENTS}:append", "rollout.max_new_tokens=40")
        data = [{"prompt": "1?", "through": through, "data_source": "both"}]
        (step,), rows = train_in(tmp_path / through, data, *settings, "run.steps=1")
        return step["train/loss"], step["train/grad_norm"], rows

    loss, grad_norm, rows = run("endpoint")
    assert (loss, grad_norm, rows) == run("reply")
    assert min(abs(loss), grad_norm) > 1e-3
    assert {(row["turns"], row["sequences"]) for row in rows} == {(3, 1)}


def test_generate_score_and_align_cover_every_sequence(tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "1?", "id": n} for n in range(2)])
    config = tiny_config(f"data.train={data}", *DELEGATING, "rollout.prompts_per_step=1")
    generate_file(config, str(data), tmp_path / "sampled.jsonl")
    score_file(config, tmp_path / "sampled.jsonl", tmp_path / "scored.jsonl")
    rows = read_rows(tmp_path / "sampled.jsonl")
    assert rows == read_rows(tmp_path / "scored.jsonl")
    counts = {row["id"]: row["sequences"] for row in rows}
    expected = [(id_, n) for id_ in range(2) for n in range(counts[id_])]
    assert [(row["id"], row["sequence"]) for row in rows] == expected

    comparison = align(config, tmp_path / "report").comparison
    assert comparison.equal
    assert len(comparison.rollouts) >= 3 * config.rollout.group_size
