import re

import numpy as np
import pytest

from megatron_fp4 import load_config
from megatron_fp4.cli import entry
from megatron_fp4.diagnostics.align.command import align
from megatron_fp4.errors import MismatchError
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.training.algorithms.grpo import train
from megatron_fp4.training.guard import check_mismatch
from tests.support.runs import TINY, read_rows, tiny_config


def perturb_rollout(monkeypatch, number):
    """In the sampler's call with this `number`, change one log-prob by one FP32 ulp."""
    generate, calls = Sampler.generate, []

    def perturbed(*arguments, **options):
        calls.append(rollouts := generate(*arguments, **options))
        if len(calls) == number:
            rollouts[0].logprobs[0] = np.nextafter(rollouts[0].logprobs[0], np.float32(0))
        return rollouts

    monkeypatch.setattr(Sampler, "generate", perturbed)


def losses(folder):
    return [(row["train/loss"], row["reward/mean"]) for row in read_rows(folder / "metrics.jsonl")]


def test_a_one_ulp_mismatch_stops_the_run_and_keeps_the_batch_and_its_weights(
    tmp_path, monkeypatch
):
    config = tiny_config(f"run.dir={tmp_path / 'stopped'}", "run.steps=3")
    perturb_rollout(monkeypatch, 2)
    with pytest.raises(MismatchError, match=r"At step 2 .* in 1 of") as stop:
        train(config)
    file, weights, batch = re.search(r"align (\S+) (\S+) --input (\S+)", str(stop.value)).groups()
    # Had the update been applied, every token would differ.
    gap = align(load_config(file, [weights]), tmp_path, tmp_path / batch).comparison.gap
    assert gap.differing == 1 < gap.tokens

    train(config)
    train(tiny_config(f"run.dir={tmp_path / 'unbroken'}", "run.steps=3"))
    assert losses(tmp_path / "stopped") == losses(tmp_path / "unbroken")


def test_a_mismatch_makes_train_exit_with_code_3(tmp_path, monkeypatch, capsys):
    def exit_(code):
        raise SystemExit(code)

    perturb_rollout(monkeypatch, 1)
    monkeypatch.setattr(entry.os, "_exit", exit_)
    with pytest.raises(SystemExit, match="3"):
        entry.main(["train", *TINY, f"run.dir={tmp_path}"])
    assert "run.on_mismatch=warn" in capsys.readouterr().err
    assert len(read_rows(tmp_path / "mismatch-step-1.jsonl")) == 12


def test_on_mismatch_warn_keeps_training(tmp_path, monkeypatch, capsys):
    perturb_rollout(monkeypatch, 1)
    train(tiny_config(f"run.dir={tmp_path}", "run.steps=2", "run.on_mismatch=warn"))
    first, second = read_rows(tmp_path / "metrics.jsonl")
    assert first["mismatch/max_abs"] > 0 == second["mismatch/max_abs"]
    assert "warning: At step 1" in capsys.readouterr().err


def test_a_nan_gap_counts_as_a_mismatch(tmp_path):
    with pytest.raises(MismatchError, match="1 of 1 tokens"):
        check_mismatch(
            tiny_config(f"run.dir={tmp_path}"), 1, [Rollout([1], [2], [0.0])], np.array([np.nan])
        )


def test_importance_sampling_keeps_an_unaligned_recipes_gap_out_of_the_clip(tmp_path):
    def first_step(cap):
        folder, naive = tmp_path / str(cap), "precision.recipe=naive-nvfp4"
        train(tiny_config(f"run.dir={folder}", "run.steps=1", naive, f"algorithm.tis_cap={cap}"))
        return read_rows(folder / "metrics.jsonl")[0]

    plain, corrected, low, lower = map(first_step, ("null", 2, 0.02, 0.01))
    assert plain["mismatch/mean_abs"] == corrected["mismatch/mean_abs"] > 0
    assert plain["train/clip_share"] > 0 == corrected["train/clip_share"]
    # Below every ratio, the cap is each token's weight.
    assert low["train/grad_norm"] == pytest.approx(2 * lower["train/grad_norm"], rel=1e-3)
