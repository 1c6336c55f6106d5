"""Expected values are derived from each paper's formula."""

import math

import pytest
import torch

from megatron_fp4.config.training import AlgorithmConfig
from megatron_fp4.learner.loss import Example, policy_loss
from megatron_fp4.learner.packing import pack
from megatron_fp4.model.head import HeadOutput
from megatron_fp4.rollouts.record import Rollout
from tests.support.numbers import DEVICE


def example(tokens, advantage, **fields):
    return Example(Rollout([0], [0] * tokens, [-1.0] * tokens), advantage, **fields)


def evaluate(examples, ratios, reference=None, by="logprobs", **settings):
    """Return the loss, its gradient `by` a head output and its statistics, at the given ratios."""
    logprobs = (torch.tensor(ratios, device=DEVICE).log() - 1).requires_grad_()
    loss = policy_loss(examples, AlgorithmConfig(**settings), max_new_tokens=10)
    rollouts = [example.rollout for example in examples]
    batch = pack(rollouts, list(range(len(examples))), 1, loss.inputs)
    extra = {k: logprobs.new_tensor(v).requires_grad_() for k, v in (reference or {}).items()}
    output = HeadOutput(logprobs, torch.zeros_like(logprobs), **extra)
    value, sums = loss.function(output, batch.lengths, **batch.loss_inputs)
    return value.item(), torch.autograd.grad(value, getattr(output, by))[0].tolist(), sums


def test_the_upper_and_lower_clips_are_separate_and_pessimistic():
    ratios = [0.7, 1.25, 1.5] * 2
    value, gradient, sums = evaluate([example(3, 1.0), example(3, -1.0)], ratios)
    assert value == pytest.approx((-(0.7 + 1.25 + 1.28) + (0.8 + 1.25 + 1.5)) / 6, abs=1e-6)
    assert gradient == pytest.approx([x / 6 for x in (-0.7, -1.25, 0, 0, 1.25, 1.5)])
    assert sums["clipped"] == 2


@pytest.mark.parametrize(
    ("average", "expected"), [("token", 1 / 10), ("sequence", 1 / 2), ("constant", 1 / 20)]
)
def test_each_averaging_mode_divides_by_its_own_denominator(average, expected):
    examples = [example(1, -1.0), example(9, 0.0)]
    assert evaluate(examples, [1.0] * 10, average=average)[0] == pytest.approx(expected)


def test_gspo_clips_the_geometric_mean_of_a_sequences_ratios():
    examples, ratios = [example(2, 1.0), example(2, 1.0)], [0.5, 2.42, 1.0, 4.0]
    value, gradient, _ = evaluate(examples, ratios, loss="gspo", average="sequence")
    assert value == pytest.approx(-(1.1 + 1.28) / 2)
    assert gradient == pytest.approx([-1.1 / 4, -1.1 / 4, 0, 0])


def test_cispo_keeps_the_gradient_of_a_clipped_token():
    value, gradient, _ = evaluate([example(2, 2.0)], [0.1, 3.0], loss="cispo", clip_low=1)
    assert value == pytest.approx(-(0.1 * (math.log(0.1) - 1) + 1.28 * (math.log(3) - 1)))
    assert gradient == pytest.approx([-0.1, -1.28])


def test_the_on_policy_term_adds_the_references_log_ratio_to_each_tokens_advantage():
    # The sampler's log-probs are -1, so the advantages are 1 + 0.5 * (0.5, -3).
    reference = {"kl": [0.2, 0.4], "teacher_logprobs": [-0.5, -4.0]}
    value, gradient, sums = evaluate([example(2, 1.0)], [1.0, 1.0], reference, distill_coef=0.5)
    assert gradient == pytest.approx([-1.25 / 2, 0.5 / 2])
    assert (value, sums["kl"].item()) == pytest.approx(((-1.25 + 0.5) / 2, 0.3))


def test_the_dual_clip_bounds_the_loss_of_a_negative_advantage():
    examples, ratios = [example(2, -1.0), example(1, 1.0)], [math.exp(5), 2.0, math.exp(5)]
    assert evaluate(examples, ratios)[1] == pytest.approx([math.exp(5) / 3, 2 / 3, 0], rel=1e-5)
    value, gradient, sums = evaluate(examples, ratios, dual_clip=3)
    assert value == pytest.approx((3 + 2 - 1.28) / 3)
    assert gradient == pytest.approx([0, 2 / 3, 0])
    assert sums["clipped"] == 2


@pytest.mark.parametrize(
    ("kl_max", "kl", "gradient"), [(None, 15.5, [0.25, 0.25]), (10, 5.5, [0, 0.25])]
)
def test_the_kl_penalty_is_averaged_as_the_loss_is_and_stops_at_its_bound(kl_max, kl, gradient):
    examples = [example(2, 0.0), example(1, 0.0, masked=True)]
    reference = {"kl": [30.0, 1.0, 7.0], "teacher_logprobs": [0.0] * 3}
    value, by_kl, sums = evaluate(examples, [1.0] * 3, reference, "kl", kl_coef=0.5, kl_max=kl_max)
    assert (value, sums["kl"].item(), by_kl) == (0.5 * kl, kl, [*gradient, 0])


def test_importance_weights_are_truncated_at_the_cap():
    examples = [example(2, 1.0, old=[-1 + math.log(1.5), -1 + math.log(5)])]
    assert evaluate(examples, [1.5, 5.0], tis_cap=2)[1] == pytest.approx([-1.5 / 2, -2 / 2])


def test_masked_responses_affect_neither_the_loss_nor_its_normalisation():
    examples = [example(1, -1.0), example(3, 5.0, masked=True)]
    assert evaluate(examples, [1.0] * 4)[:2] == (1.0, [1.0, 0, 0, 0])
    assert evaluate(examples[1:], [1.0] * 3)[:2] == (0.0, [0, 0, 0])


@pytest.mark.parametrize("average", ["token", "sequence", "constant"])
def test_the_sequences_of_one_episode_count_as_one_response(average):
    whole = [example(5, 1.0), example(2, -1.0)]
    split = [example(1, 1.0, response="a"), example(4, 1.0, response="a"), example(2, -1.0)]
    results = [evaluate(examples, [1.1] * 7, average=average)[:2] for examples in (whole, split)]
    assert results[0] == results[1]
