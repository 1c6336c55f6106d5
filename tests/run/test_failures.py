"""Each phase of step 3 fails in turn. The finished steps must be saved, and resume exactly."""

import gc
import json
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from megatron_fp4 import UserError
from megatron_fp4.data import PromptStream
from megatron_fp4.learner.learner import Learner
from megatron_fp4.parallel import world
from megatron_fp4.rewards import Grader
from megatron_fp4.run.log import RunLog
from megatron_fp4.run.tensorboard import TensorBoardWriter
from megatron_fp4.sampler import Sampler
from megatron_fp4.training import steps
from megatron_fp4.training.algorithms.grpo import GRPO, train
from megatron_fp4.training.algorithms.sft import sft
from tests.support.grading import reward_file
from tests.support.resuming import assert_same_run, checkpoint_names, repeatable_metrics
from tests.support.runs import run_ranks, tiny_config, write_rows

# phase -> (class, its method that raises in step 3, at which call, the step that must be saved)
PHASES = {
    "data": (PromptStream, "take", 1, 2),
    "sampling": (Sampler, "generate", 1, 2),
    "grading": (Grader, "submit", 1, 2),
    "backward": (Learner, "backward", 1, 2),
    "second-update": (Learner, "step", 2, 2),
    "evaluation": (steps, "evaluate", 1, 3),
    "logging": (RunLog, "write", 1, 3),
    "logging-on-rank-0": (TensorBoardWriter, "write", 1, 3),
}
EVALUATION = ("data.eval=task:next-digit", "eval.every=3", "eval.max_prompts=2")


class InjectedError(Exception):
    pass


def config_of(run_dir, *settings):
    short = ("run.steps=4", "rollout.max_new_tokens=2", "rollout.prompts_per_step=2")
    return tiny_config(f"run.dir={run_dir}", *short, *settings)


def with_every_phase(run_dir, *layout):
    return config_of(run_dir, "algorithm.minibatches=2", *EVALUATION, *layout)


@contextmanager
def inject_in_step_3(owner, name, call, act):
    """From step 3 on, run `act` before `owner.name`, starting with its call number `call`."""
    original, take_step, calls = getattr(owner, name), GRPO.step, []

    def injected(*arguments, **options):
        calls.append(name)
        if len(calls) >= call:
            act(*arguments)
        return original(*arguments, **options)

    def step(grpo, number):
        if number == 3:
            patch.setattr(owner, name, injected)
        return take_step(grpo, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GRPO, "step", step)
        yield


def fail(*_):
    raise InjectedError


def fail_and_resume(run_dir, phase, *layout):
    """Fail in `phase`, resume to the end, and return the checkpoints that the failure left."""
    config = with_every_phase(run_dir, *layout)
    with inject_in_step_3(*PHASES[phase][:3], fail), pytest.raises(Exception) as failure:
        train(config)
    assert "InjectedError" in repr(failure.value)
    saved = checkpoint_names(run_dir)
    train(config)
    return saved


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(with_every_phase(folder))
    assert "eval/next-digit/avg@1" in repeatable_metrics(folder)[2]
    return folder


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("two-ranks")
    run_ranks(2, "tests.run.test_failures", root)
    return root


@pytest.mark.parametrize("phase", PHASES)
def test_on_one_rank_a_failure_loses_no_finished_step(phase, unbroken, tmp_path):
    assert fail_and_resume(tmp_path, phase) == [f"step-{PHASES[phase][3]:06d}"]
    assert_same_run(tmp_path, unbroken, 4)


@pytest.mark.parametrize("phase", PHASES)
def test_on_two_ranks_a_failure_loses_no_finished_step(phase, on_two_ranks):
    saved = json.loads((on_two_ranks / "saved.json").read_text())
    assert saved[phase] == [f"step-{PHASES[phase][3]:06d}"]
    assert_same_run(on_two_ranks / phase, on_two_ranks / "unbroken", 4)


def test_without_rollback_a_partly_applied_step_is_not_saved(tmp_path, capsys):
    with inject_in_step_3(Learner, "step", 2, fail), pytest.raises(InjectedError):
        train(with_every_phase(tmp_path, "run.rollback=false"))
    assert "steps from 1 to 2 are not saved" in capsys.readouterr().err
    assert not (tmp_path / "checkpoints").exists()


FLAKY_REWARD = """
import os, zlib
def score(data_source, solution_str, flag, source):
    if os.path.exists(flag) and data_source == source:
        raise ConnectionError("the service is down")
    return zlib.crc32(solution_str.encode()) % 100
"""


def flaky_reward(folder, source):
    function = reward_file(folder, FLAKY_REWARD)
    kwargs = (f"reward.kwargs.flag={folder / 'down'}", f"reward.kwargs.source={source}")
    return (f"reward.function={function}", *kwargs)


def test_a_resume_repeats_the_steps_of_a_reward_outage(tmp_path):
    settings = (*flaky_reward(tmp_path, "next-digit"), "run.steps=6")
    train(config_of(tmp_path / "unbroken", *settings))
    config = config_of(tmp_path / "run", *settings, "run.save_every=4")
    outage = inject_in_step_3(PromptStream, "take", 1, lambda *_: (tmp_path / "down").touch())
    with outage, pytest.raises(UserError, match=r"last 3 steps.*the service is down"):
        train(config)
    assert checkpoint_names(tmp_path / "run") == ["step-000002"]
    (tmp_path / "down").unlink()
    train(config)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 6)


def test_the_last_step_is_saved_first_and_a_resume_repeats_its_failed_evaluation(tmp_path):
    held_out = write_rows(tmp_path / "held-out.jsonl", [{"prompt": "7="}])
    settings = (*flaky_reward(tmp_path, "held-out"), f"data.eval={held_out}", "run.steps=3")
    train(config_of(tmp_path / "unbroken", *settings))
    (tmp_path / "down").touch()
    seen = []
    spy = inject_in_step_3(
        steps, "evaluate", 1, lambda *_: seen.extend(checkpoint_names(tmp_path / "run"))
    )
    with spy, pytest.raises(UserError, match="the service is down"):
        train(config_of(tmp_path / "run", *settings))
    assert seen == ["step-000003"]
    (tmp_path / "down").unlink()
    for _ in range(2):
        train(config_of(tmp_path / "run", *settings))
        assert_same_run(tmp_path / "run", tmp_path / "unbroken", 3)


@pytest.mark.parametrize("command", [train, sft])
def test_a_row_that_cannot_be_tokenised_loses_no_step_and_can_be_skipped(
    command, tmp_path, monkeypatch
):
    # Imitate a file so large that the check before step 1 does not reach the bad row.
    monkeypatch.setattr("megatron_fp4.data.prompts._SUMMARY_ROWS", 1)
    rows = [{"prompt": "why?" if row == 4 else f"{row}=", "answer": "1"} for row in range(10)]
    data = f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"
    settings = (data, "data.shuffle=false", "model.tokenizer=digits")
    with pytest.raises(UserError, match=r"line 5.*data\.skip_bad_rows"):
        command(config_of(tmp_path / "run", *settings))
    assert checkpoint_names(tmp_path / "run") == ["step-000002"]
    command(config_of(tmp_path / "run", *settings, "data.skip_bad_rows=true"))
    assert [row["step"] for row in repeatable_metrics(tmp_path / "run")] == [1, 2, 3, 4]


def test_a_response_too_long_for_sft_loses_no_step_and_can_be_skipped(tmp_path):
    rows = [{"prompt": "q", "completion": "a" * (50_000 if row == 4 else 1)} for row in range(10)]
    settings = (f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "data.shuffle=false")
    with pytest.raises(UserError, match=r"line 5.*positions.*data\.skip_bad_rows"):
        sft(config_of(tmp_path / "run", *settings))
    assert checkpoint_names(tmp_path / "run") == ["step-000002"]
    sft(config_of(tmp_path / "run", *settings, "data.skip_bad_rows=true"))
    assert [row["step"] for row in repeatable_metrics(tmp_path / "run")] == [1, 2, 3, 4]


def test_weights_that_are_not_finite_stop_the_run_and_replace_no_checkpoint(tmp_path):
    saving = ("run.save_every=1", "run.keep_checkpoints=1", "precision.recipe=bf16")
    train(config_of(tmp_path, *saving, "run.steps=1"))
    with pytest.raises(UserError, match="After step 2 the weights are not finite"):
        train(config_of(tmp_path, *saving, "optim.lr=1e38", "optim.weight_decay=1000"))
    assert checkpoint_names(tmp_path) == ["step-000001"]


def test_a_model_that_is_not_finite_is_refused_before_step_1(tmp_path):
    with pytest.raises(UserError, match="weights are not finite"):
        train(config_of(tmp_path, "model.embedding_std=1e39"))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_run_whose_updates_are_all_skipped_stops_and_saves_none_of_them(tmp_path, monkeypatch):
    saving = ("run.save_every=1", "run.keep_checkpoints=1")
    train(config_of(tmp_path, *saving, "run.steps=1"))
    step = Learner.step

    def with_nan_gradient(learner, rate):
        for parameter in learner.policy.parameters():
            parameter.main_grad.fill_(torch.nan)
        return step(learner, rate)

    monkeypatch.setattr(Learner, "step", with_nan_gradient)
    for last, logged in ((2, [1]), (9, [1, 2, 3])):
        with pytest.raises(UserError, match="No update has been applied since step 2"):
            train(config_of(tmp_path, *saving, f"run.steps={last}"))
        assert checkpoint_names(tmp_path) == ["step-000001"]
        assert [row["step"] for row in repeatable_metrics(tmp_path)] == logged


def run_all(root):
    gc.freeze()  # Otherwise each full garbage collection walks every imported module.
    train(with_every_phase(root / "unbroken", "parallel.ep=2"))
    saved = {phase: fail_and_resume(root / phase, phase, "parallel.ep=2") for phase in PHASES}
    if world.rank() == 0:
        (root / "saved.json").write_text(json.dumps(saved))


if __name__ == "__main__":
    run_all(Path(sys.argv[1]))
