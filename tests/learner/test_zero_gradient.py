import pytest

from megatron_fp4.learner.loss import Example, policy_loss
from megatron_fp4.learner.zero_gradient import drop_zero_gradient
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.training.algorithms.grpo import train
from megatron_fp4_kernels.attention import PREFIX_UNIT
from tests.support.models import trainer_for
from tests.support.numbers import relative_error
from tests.support.resuming import repeatable_metrics
from tests.support.runs import random_requests, read_rows, tiny_config, write_rows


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
def test_zero_gradient_sequences_are_kept_only_to_fill_one_micro_batch(advantages, settings, kept):
    """Each sequence has 4 input tokens. An advantage of None stands for a masked example."""
    config = tiny_config(*settings)
    examples = [
        Example(Rollout([index] * 4, [0], [0.0]), advantage or 0.0, masked=advantage is None)
        for index, advantage in enumerate(advantages)
    ]
    rollouts, _, rest = drop_zero_gradient(
        examples, policy_loss(examples, config.algorithm, 1), config
    )
    assert [rollout.prompt_ids[0] for rollout in rollouts] == kept
    assert sorted(rollout.prompt_ids[0] for rollout in (*rollouts, *rest)) == [0, 1, 2, 3]


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_dropping_zero_gradient_sequences_changes_the_gradient_only_by_rounding(average):
    config = tiny_config("learner.micro_batch_tokens=40", f"algorithm.average={average}")
    learner, sampler = trainer_for(config)
    everything = sampler.generate(random_requests([9, 20, 5], copies=2))
    examples = [Example(*pair) for pair in zip(everything, [0, 0, 1, -0.5, 0, 0], strict=True)]
    loss = policy_loss(examples, config.algorithm, config.rollout.max_new_tokens)
    fewer, their_loss, _ = drop_zero_gradient(examples, loss, config)
    assert fewer == everything[2:4]

    values, gradients = [], []
    for batch in ((everything, 1.0, loss), (fewer, 1.0, their_loss)):
        values.append(learner.backward(*batch).sums["loss"])
        gradients.append([weight.main_grad.clone() for weight in learner.policy.parameters()])
    assert values[1] == pytest.approx(values[0]) != 0
    assert max(relative_error(*pair) for pair in zip(*gradients, strict=True)) < 1e-2


def test_a_step_with_all_advantages_zero_still_checks_every_token_for_mismatch(tmp_path):
    settings = ("reward.function=exact", "learner.micro_batch_tokens=20", "rollout.ignore_eos=true")
    train(tiny_config(*settings, f"run.dir={tmp_path}", "run.steps=1"))
    (row,) = read_rows(tmp_path / "metrics.jsonl")
    assert row["reward/zero_variance_groups"] == 1
    assert (row["rollout/tokens"], row["mismatch/tokens"], row["mismatch/max_abs"]) == (72, 72, 0)


def test_a_steps_metrics_do_not_depend_on_the_micro_batch_size(tmp_path):
    # The prompts are long enough to be shared, and only the first group's rewards differ.
    prompts = [{"prompt": letter * (PREFIX_UNIT + 2), "answer": letter} for letter in "ab"]
    (tmp_path / "reward.py").write_text(
        "def score(solution_str, ground_truth):\n"
        "    return sum(solution_str.encode()) if ground_truth == 'a' else 0"
    )
    settings = (f"data.train={write_rows(tmp_path / 'rows.jsonl', prompts)}", "run.steps=1")
    settings += (f"reward.function={tmp_path}/reward.py:score", "rollout.prompts_per_step=2")
    settings += (f"data.max_prompt_tokens={2 * PREFIX_UNIT}", "rollout.max_new_tokens=3")
    rows = []
    for tokens in (8192, 8):
        run = tmp_path / str(tokens)
        train(tiny_config(*settings, f"run.dir={run}", f"learner.micro_batch_tokens={tokens}"))
        rows += repeatable_metrics(run)
    assert rows[0]["reward/zero_variance_groups"] == 0.5
    # The gradient differs by rounding, and the FP4 shares are estimated from a sample of rows.
    exact = [name for name in rows[0] if not name.startswith(("fp4/", "train/grad_norm"))]
    assert {"train/entropy", "mismatch/tokens", "experts/max_load"} <= set(exact)
    whole, split = ({name: row[name] for name in exact} for row in rows)
    assert split == pytest.approx(whole, abs=1e-6)
