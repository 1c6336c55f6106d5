import pytest

from megatron_fp4.run.retention import prune_checkpoints
from megatron_fp4.training import steps
from megatron_fp4.training.algorithms.grpo import train
from tests.support.resuming import checkpoint_names
from tests.support.runs import tiny_config, write_rows


def test_the_best_evaluated_checkpoint_outlives_a_collapse_and_a_resume(
    tmp_path, monkeypatch, capsys
):
    accuracies = iter([0.2, 0.9, 0.1, 0.0])
    monkeypatch.setattr(steps, "evaluate", lambda *_, **__: {"eval/digits/avg@1": next(accuracies)})
    settings = (f"run.dir={tmp_path}", "data.eval=task:next-digit", "rollout.max_new_tokens=2")
    settings += ("eval.every=1", "run.save_every=1", "run.keep_checkpoints=1")
    train(tiny_config(*settings, "run.steps=2"))
    assert checkpoint_names(tmp_path) == ["step-000002"]
    train(tiny_config(*settings, "run.steps=4"))
    assert checkpoint_names(tmp_path) == ["step-000002", "step-000004"]
    printed = capsys.readouterr().err
    deleted = [
        step for step in range(5) if f"Deleted {tmp_path}/checkpoints/step-00000{step}" in printed
    ]
    assert deleted == [1, 3]


@pytest.mark.parametrize(
    ("evaluations", "kept"),
    [
        ({}, [4]),
        ({1: {"a/avg@1": 0.5}, 2: {"a/avg@1": 0.5}, 3: {"a/avg@1": None}}, [2, 4]),
        ({1: {"a/avg@1": 0.9, "b/avg@1": 0.0}, 2: {"a/avg@1": 0.5, "b/avg@1": 0.5}}, [2, 4]),
        ({1: {"a/avg@1": 0.5}, 2: {"a/avg@1": 0.4, "a/sources/s/avg@1": 1}}, [1, 4]),
        ({0: {"a/avg@1": 1.0}, 1: {"a/avg@1": 0.5}, 2: {"a/avg@1": 0.4}}, [1, 4]),
        ({1: {"hard/avg@1": 0.2}, 2: {"easy/avg@1": 0.9}, 3: {"easy/avg@1": 0.8}}, [1, 2, 4]),
    ],
    ids=["none", "a tie", "two sets", "data sources", "an unsaved best", "changed sets"],
)  # fmt: skip
def test_the_best_checkpoint_has_the_highest_mean_accuracy_among_comparable_ones(
    tmp_path, evaluations, kept
):
    for step in range(1, 5):
        (tmp_path / f"checkpoints/step-{step:06}").mkdir(parents=True)
    rows = [
        {"step": step} | {f"eval/{name}": value for name, value in metrics.items()}
        for step, metrics in evaluations.items()
    ]
    write_rows(tmp_path / "metrics.jsonl", rows)
    prune_checkpoints(tmp_path, 1)
    assert checkpoint_names(tmp_path) == [f"step-{step:06}" for step in kept]
