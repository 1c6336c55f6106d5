"""`algorithm.advantage` and `algorithm.loss` as a user's own functions."""

import re

import pytest

from megatron_fp4 import UserError
from megatron_fp4.learner.loss import Example, policy_loss
from megatron_fp4.learner.zero_gradient import drop_zero_gradient
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.training.algorithms.grpo import train
from tests.support.grading import reward_file
from tests.support.models import trainer_for
from tests.support.resuming import assert_same_run
from tests.support.runs import ROOT, read_rows, tiny_config

ROLLOUTS = [Rollout([1, 2], [3] * n, [-1.0] * n) for n in (2, 6)]


@pytest.fixture(scope="module")
def learner():
    return trainer_for(tiny_config("learner.micro_batch_tokens=4"))[0]


def backward(learner, folder, source, *settings):
    config = tiny_config(f"algorithm.loss={reward_file(folder, source)}", *settings)
    examples = [Example(*pair) for pair in zip(ROLLOUTS, (1.0, 0.0), strict=True)]
    loss = policy_loss(examples, config.algorithm, 6)
    rollouts, loss, _ = drop_zero_gradient(examples, loss, learner.config)
    return learner.backward(rollouts, 1.0, loss)


def test_a_users_copy_of_grpo_gives_the_built_in_runs_numbers(tmp_path):
    settings = ("run.steps=2", "algorithm.minibatches=2", "learner.micro_batch_tokens=40")
    own = [f"algorithm.{f}={ROOT}/examples/own_algorithm.py:{f}" for f in ("advantage", "loss")]
    train(tiny_config(*settings, f"run.dir={tmp_path / 'built-in'}"))
    train(tiny_config(*settings, *own, f"run.dir={tmp_path / 'own'}"))
    assert_same_run(tmp_path / "own", tmp_path / "built-in", 2)
    assert all(row["train/clip_share"] > 0 for row in read_rows(tmp_path / "own/metrics.jsonl"))


@pytest.mark.parametrize(("average", "mean"), [("token", (2 * 3 + 6 * 2) / 8), ("sequence", 2.5)])
def test_losses_and_statistics_are_averaged_over_all_micro_batches_and_zero_advantages(
    learner, tmp_path, average, mean
):
    source = "def score(logp, advantages, c): return 0 * logp + advantages + c, {'a': advantages}"
    settings = (f"algorithm.average={average}", "algorithm.kwargs={c: 2}")
    sums = backward(learner, tmp_path, source, *settings).sums
    assert sums == pytest.approx({"loss": mean, "loss/a": mean - 2})


@pytest.mark.parametrize(
    ("returned", "problem"),
    [
        ("logprobs.mean()", "returned its losses with shape []"),
        ("logprobs[:, None]", "returned its losses with shape [6, 1]"),
        ("None", "returned its losses with type NoneType"),
        ("logprobs, {'a': 1.0}", "returned the statistic 'a' with type float"),
        ("logprobs.detach()", "returned losses that have no gradient"),
        ("logprobs.log()", "gave a loss or a gradient that is not finite"),
        ("(logprobs * 0).sqrt()", "gave a loss or a gradient that is not finite"),
        ("logprobs.exp().mul_(2)", "cannot be differentiated"),
        ("logprobs.nothing", "raised AttributeError"),
    ],
)
def test_a_mistake_in_a_users_loss_names_the_function(learner, tmp_path, returned, problem):
    with pytest.raises(UserError, match=rf"algorithm\.loss=.*py:score {re.escape(problem)}"):
        backward(learner, tmp_path, f"def score(logprobs): return {returned}")


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("algorithm.loss=ppo", "write grpo, gspo, cispo, file.py:name"),
        ("algorithm.advantage=missing.py:f", "missing.py does not exist"),
        (f"algorithm.loss={ROOT}/examples/custom_reward.py:compute_score", "logprobs first"),
        ("algorithm.kwargs={beta: 1}", "has beta, which neither"),
        ("algorithm.kwargs={lengths: 1}", "would hide the argument lengths"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_the_run(tmp_path, setting, problem):
    with pytest.raises(UserError, match=problem):
        train(tiny_config(setting, f"run.dir={tmp_path / 'run'}"))
    assert not (tmp_path / "run").exists()
