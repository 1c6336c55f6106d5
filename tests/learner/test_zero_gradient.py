import pytest

from megatron_fp4.learner.idle import without_idle
from megatron_fp4.learner.loss import Example, policy_loss
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.training.grpo import train
from tests.support.models import trainer_for
from tests.support.numbers import relative_error
from tests.support.runs import random_requests, read_rows, tiny_config


@pytest.mark.parametrize(
    ("advantages", "settings", "kept"),
    [
        ([0, 1, 0, -1], ["learner.micro_batch_tokens=8"], [1, 3]),
        ([0, 1, 0, -1], ["learner.micro_batch_tokens=12"], [0, 1, 3]),
        ([0, 0, 0, 0], ["learner.micro_batch_tokens=1"], [0]),
        ([0, 1, 0, None], ["learner.micro_batch_tokens=1"], [1]),
        ([0, 1, 0, None], ["learner.micro_batch_tokens=1", "algorithm.kl_coef=0.1"], [0, 1, 2]),
    ],
)
def test_idle_sequences_only_fill_up_one_micro_batch(advantages, settings, kept):
    """Each sequence has 4 tokens of input. One without an advantage is masked."""
    config = tiny_config(*settings)
    examples = [
        Example(Rollout([index] * 4, [0], [0.0]), advantage or 0.0, masked=advantage is None)
        for index, advantage in enumerate(advantages)
    ]
    rollouts, _ = without_idle(examples, policy_loss(examples, config.algorithm, 1), config)
    assert [rollout.prompt_ids[0] for rollout in rollouts] == kept


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_leaving_them_out_changes_the_gradient_only_by_rounding(average):
    config = tiny_config("learner.micro_batch_tokens=40", f"algorithm.average={average}")
    learner, sampler = trainer_for(config)
    everything = sampler.generate(random_requests([9, 20, 5], copies=2))
    examples = [Example(*pair) for pair in zip(everything, [0, 0, 1, -0.5, 0, 0], strict=True)]
    loss = policy_loss(examples, config.algorithm, config.rollout.max_new_tokens)
    fewer, their_loss = without_idle(examples, loss, config)
    assert fewer == everything[2:4]

    values, gradients = [], []
    for batch in ((everything, 1.0, loss), (fewer, 1.0, their_loss)):
        values.append(learner.backward(*batch).sums["loss"])
        gradients.append([weight.main_grad.clone() for weight in learner.policy.parameters()])
    assert values[1] == pytest.approx(values[0]) != 0
    assert max(relative_error(*pair) for pair in zip(*gradients, strict=True)) < 1e-2


def test_a_step_with_nothing_to_learn_still_compares_a_micro_batch(tmp_path):
    settings = ("reward.function=exact", "learner.micro_batch_tokens=20", "rollout.ignore_eos=true")
    train(tiny_config(*settings, f"run.dir={tmp_path}", "run.steps=1"))
    (row,) = read_rows(tmp_path / "metrics.jsonl")
    assert row["reward/zero_variance_groups"] == 1
    # A sequence has 2 tokens of prompt and 6 of response, so two of the twelve fit.
    assert (row["rollout/tokens"], row["mismatch/tokens"], row["mismatch/max_abs"]) == (72, 12, 0)
