"""Recomputation. Two ranks run this file as a module, with the layouts as arguments."""

import sys
import weakref
from bisect import bisect_left

import numpy as np
import pytest
import torch

from megatron_fp4.config.recompute import Recompute
from megatron_fp4.learner.learner import Learner
from megatron_fp4.model.hooks import before_forward, wrapped
from megatron_fp4.model.recompute import recomputed, recomputing
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Rollout
from tests.support.layouts import whole_gradients
from tests.support.models import backward, policy_for
from tests.support.numbers import assert_same_tensors
from tests.support.runs import run_ranks, tiny_config

QWEN3_5 = ("model.family=qwen3_5_moe_text", "model.hf_overrides.full_attention_interval=2")
IDS = np.random.default_rng(0).integers(256, size=40)
# Each is a micro-batch of its own.
ROLLOUTS = [Rollout(IDS[:3], IDS[3:end], [-5.5] * (end - 3)) for end in (25, 21, 13)]


def learner_for(*settings):
    config = tiny_config("learner.micro_batch_tokens=24", *settings)
    return Learner(policy_for(config, trainable=True), config)


def gradients(learner):
    backward(learner, ROLLOUTS)
    return whole_gradients(learner)


def gradients_at(learner, level_of):
    """Return the gradients if a layer recomputes `level_of(its index + the micro-batch's)`."""

    def choose(_, tokens):
        layers = range(len(learner.policy.decoder.layers))
        return [tuple(Recompute(level_of(i + n)) for i in layers) for n in range(len(tokens))]

    with wrapped(learner.recompute, "choose", choose):
        return gradients(learner)


def assert_no_choice_changes_the_gradient(*settings):
    learner = learner_for("learner.recompute=false", *settings)
    expected = gradients(learner)
    assert sum(bool(gradient.any()) for gradient in expected.values()) > len(expected) / 2
    for level in (Recompute.ROWWISE, Recompute.QKV, Recompute.GATE_UP):
        assert_same_tensors(gradients_at(learner, lambda _, level=level: level), expected)
    assert_same_tensors(gradients_at(learner, lambda n: (2 + n) % len(Recompute)), expected)
    assert_same_tensors(gradients(learner_for("learner.recompute=true", *settings)), expected)


@pytest.mark.parametrize(
    "settings",
    [
        ("precision.kv_cache=fp8", "precision.bf16_last_layers=1"),
        ("learner.freeze=[embedding.*,*.layers.0.input_*]", "precision.backward=original"),
        (*QWEN3_5, "learner.freeze=embedding.*", "precision.backward=fp8"),
        ("model.family=llama",),
    ],
    ids=["qwen3", "frozen embedding", "qwen3.5", "dense"],
)
def test_no_choice_changes_a_bit_of_the_gradient(settings):
    assert_no_choice_changes_the_gradient(*settings)


def test_no_choice_changes_a_bit_of_the_gradient_on_two_ranks():
    layouts = ("parallel.tp=2 parallel.ep=2 model.kv_heads=1", "parallel.pp=2")
    run_ranks(2, "tests.learner.test_recompute", *layouts)


def smallest_card_that_keeps_attention(learner, tokens):
    stage = learner.recompute.stage(None)

    def keeps_attention(card_bytes):
        return max(stage.recompute_levels(card_bytes, tokens, 1)) < Recompute.LAYER

    return bisect_left(range(1 << 34), True, key=keeps_attention)


def check_ranks_choose_alike_and_defer_no_more_than_they_kept():
    """Under EP, one rank's first micro-batch has 24 tokens and the other's has 20."""
    learner, seen = learner_for("parallel.ep=2"), []
    policy, deferred = learner.policy, learner.policy.dispatcher.deferred.experts
    with before_forward(policy, lambda _, context: seen.append((context.recompute, len(deferred)))):
        expected = gradients(learner)
        learner.recompute.card_bytes = smallest_card_that_keeps_attention(learner, 20)
        assert_same_tensors(gradients(learner), expected)
        gradients_at(learner, lambda _: Recompute.GATE_UP)
    assert world.gather(seen) == [seen] * 2
    assert seen[2][0][0] == Recompute.LAYER
    assert (seen[1][1], seen[5][1]) == (2 * 2, 0)  # Two layers, each in two parts.


def test_auto_recomputes_less_of_a_smaller_micro_batch_and_prints_its_choice(capsys):
    learner = learner_for("learner.freeze=embedding.*")
    expected, chosen = gradients(learner), []
    learner.recompute.card_bytes = smallest_card_that_keeps_attention(learner, 24)
    with before_forward(learner.policy, lambda _, context: chosen.append(context.recompute)):
        assert_same_tensors(gradients(learner), expected)
    largest, _, smallest = (sum(levels.values()) for levels in chosen)
    assert largest > smallest
    assert "A micro-batch of 24 tokens recomputes norms and SwiGLU in 2" in capsys.readouterr().err


def test_recomputed_results_are_freed_after_the_forward_and_computed_once_in_the_backward():
    storages = []

    def exp_of_sine(x):
        inner = x.sin()
        result = inner.exp()
        storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in (inner, result))
        return result

    x = torch.linspace(0, 1, 6, dtype=torch.float64, requires_grad=True)
    with recomputing(Recompute.ROWWISE):
        y = recomputed(Recompute.ROWWISE, exp_of_sine, x)
        loss = y[1::2].square().sum() + y.square().sum()
    del y
    assert [storage() for storage in storages] == [None, None]
    loss.backward()
    assert [storage() for storage in storages] == [None] * 4
    expected = 2 * (2 * x.sin()).exp() * x.cos() * torch.tensor([1, 2] * 3)
    assert torch.allclose(x.grad, expected)


if __name__ == "__main__":
    for layout in sys.argv[1:]:
        assert_no_choice_changes_the_gradient(*layout.split())
    check_ranks_choose_alike_and_defer_no_more_than_they_kept()
    world.barrier()
