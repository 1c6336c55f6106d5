import shutil
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from megatron_fp4 import train
from megatron_fp4.learner import drafter as training
from megatron_fp4.learner.drafter import DrafterTrainer
from megatron_fp4.learner.drafter_loss import logit_gradient
from megatron_fp4.learner.forward import score
from megatron_fp4.plan.stage import stages_of
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.capacity import Capacity
from megatron_fp4.training.evaluation import evaluate_model
from megatron_fp4.training.offline import generate_file
from megatron_fp4.weights.source import find_model
from tests.support.drafter import always_drafting, results_of, training_state
from tests.support.models import policy_for
from tests.support.numbers import assert_same_tensors
from tests.support.resuming import saved_tensors
from tests.support.runs import read_rows, tiny_config, write_rows

SHORT = ("run.rollouts_every=1", "run.steps=3", "optim.lr=1e-4", "model.init_std=0.3")
LEARNED = "rollout.drafter=learned"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sizes = ("rollout.max_new_tokens=32", "rollout.group_size=8", "rollout.prompts_per_step=4")
    train(tiny_config(*SHORT, *sizes, LEARNED, f"run.dir={folder}"))
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    saves = ("run.save_every=1", "run.keep_checkpoints=3", "rollout.draft_tokens=0")
    train(tiny_config(*SHORT, *saves, f"run.dir={folder}"))
    return folder


def test_the_acceptance_rises_within_a_few_steps(run):
    first, _, last = read_rows(run / "metrics.jsonl")
    assert last["drafter/acceptance"] > 1.3 * first["drafter/acceptance"] > 0
    assert last["drafter/total_variation"] < first["drafter/total_variation"]


def test_generate_and_eval_use_the_drafter_of_the_run(run, tmp_path, capsys):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "1=", "answer": "2"}] * 8)
    settings = (f"model.path={run}", "rollout.max_new_tokens=20", f"data.eval={prompts}")
    with always_drafting():
        counts = generate_file(tiny_config(*settings), str(prompts), tmp_path / "learned.jsonl")
    assert counts.learned_hits > 0 and counts.decoded_tokens > counts.decode_steps
    config = tiny_config(*settings, "rollout.drafter=ngram")
    assert generate_file(config, str(prompts), tmp_path / "ngram.jsonl").learned_hits == 0
    assert read_rows(tmp_path / "learned.jsonl") == read_rows(tmp_path / "ngram.jsonl")
    capsys.readouterr()
    evaluate_model(tiny_config(*settings, "eval.max_new_tokens=2"))
    assert "Loaded the drafter in" in "".join(capsys.readouterr())


def test_a_drafter_that_is_not_finite_is_reset_and_changes_nothing(
    plain, tmp_path, monkeypatch, capsys
):
    """The run resumes a checkpoint that has no drafter. Step 2 samples with NaN weights."""
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    for step in (2, 3):
        shutil.rmtree(tmp_path / "checkpoints" / f"step-{step:06d}")
    opened = DrafterTrainer.open

    def open_poisoned(*arguments):
        (trainer := opened(*arguments)).model.flat[::7] = torch.nan
        return trainer

    monkeypatch.setattr(DrafterTrainer, "open", open_poisoned)
    with always_drafting():
        train(tiny_config(*SHORT, LEARNED, f"run.dir={tmp_path}"))
    output = " ".join("".join(capsys.readouterr()).split())
    assert "The drafter starts from random weights" in output
    assert output.count("warning: The drafter's weights are not finite") == 1
    assert results_of(tmp_path) == results_of(plain)
    assert_same_tensors(saved_tensors(tmp_path, 3), saved_tensors(plain, 3))
    # One update has followed the reset. It made two passes, each of one optimizer step.
    state = training_state(tmp_path, 3)
    assert state["step"] == 2 and state["master"].isfinite().all()


def test_the_tokens_of_an_update_are_bounded_and_running_out_of_memory_only_warns(
    monkeypatch, capsys
):
    backward, calls = training.backward, []

    def fail_once(*arguments):
        calls.append(len(arguments[4]))
        if len(calls) == 1:
            raise torch.OutOfMemoryError
        return backward(*arguments)

    monkeypatch.setattr(training, "backward", fail_once)
    config = tiny_config(LEARNED, "rollout.drafter_tokens=28")
    trainer = DrafterTrainer.open(policy_for(config), config.rollout, find_model(config.model))
    rollouts = [Rollout([1, 2], list(range(first, first + 6))) for first in range(12)]
    with trainer.recording(rollouts):
        score(trainer.model.policy, rollouts, 1.0, micro_batch_tokens=14)
    assert trainer.learn()["drafter/tokens"] == 2 * 5
    # Two micro-batches of two sequences, whose first token is not sampled in a decode step.
    assert calls == [2 * 5, 2 * 5]
    assert "ran out of memory in 1 batches" in "".join(capsys.readouterr())


def test_an_optimizer_step_that_runs_out_of_memory_only_warns(monkeypatch, capsys):
    monkeypatch.setattr(torch.optim.Muon, "step", Mock(side_effect=torch.OutOfMemoryError))
    config, rollouts = tiny_config(LEARNED), [Rollout([1, 2], [3, 4, 5, 6])]
    trainer = DrafterTrainer.open(policy_for(config), config.rollout, find_model(config.model))
    before = trainer.model.flat.clone()
    with trainer.recording(rollouts):
        score(trainer.model.policy, rollouts, 1.0, micro_batch_tokens=14)
    trainer.learn()
    assert torch.equal(trainer.model.flat, before)
    assert "ran out of memory in 2 batches" in "".join(capsys.readouterr())


def test_the_plan_counts_the_drafters_weights_optimizer_and_cache():
    config, plain = tiny_config(LEARNED), tiny_config()
    source = find_model(config.model)
    trainer = DrafterTrainer.open(policy := policy_for(config), config.rollout, source)
    state = trainer._optimizer.state
    held = (trainer.model.flat, state["master"], state["momentum"])
    head = trainer.model.head[: source.architecture.vocab_size]
    (ours,), (theirs,) = (stages_of(source.architecture, c, 1, True) for c in (config, plain))
    assert ours.resident == theirs.resident | {"drafter": sum(x.nbytes for x in (*held, head))}

    sampler = Sampler(policy, config.rollout, (), draft_model=trainer.model)
    with sampler.running(Capacity(1, 64), config.rollout):
        page_bytes = sampler.runner.cache.nbytes / sampler.scheduler.limits.pages
    assert ours.page_bytes == page_bytes > theirs.page_bytes


def test_the_logit_gradient_is_that_of_the_mixed_loss():
    theirs = torch.randn(6, 20).softmax(1)
    logits = (theirs.log() + torch.randn(6, 20) * torch.arange(1, 7)[:, None] / 3).requires_grad_()
    variation = (logits.softmax(1) - theirs).abs().sum(1) / 2
    weight = variation.detach() ** 2
    cross_entropy = F.cross_entropy(logits, theirs, reduction="none")
    (weight * cross_entropy + (1 - weight) * variation).sum().backward()
    gradient, distance = logit_gradient(logits.detach().softmax(1), theirs)
    torch.testing.assert_close(gradient, logits.grad)
    torch.testing.assert_close(distance, variation.detach())
