import numpy as np
import pytest
import torch

from megatron_fp4.errors import UserError
from megatron_fp4.learner.forward import score
from megatron_fp4.model import head
from megatron_fp4.model.hooks import before_forward
from megatron_fp4.rollouts.record import Rollout
from tests.support.models import assert_packed_follow_parameters, backward, same_bits, trainer_for
from tests.support.numbers import relative_error
from tests.support.runs import random_requests, tiny_config


def gradients(learner):
    weights = ((name, module.weight) for name, module in learner.policy.named_weights())
    return {name: weight.main_grad.clone() for name, weight in weights if weight.requires_grad}


def parameters(learner):
    return {name: m.weight.detach().clone() for name, m in learner.policy.named_weights()}


def after_backward(*settings):
    learner, sampler = trainer_for(tiny_config(*settings))
    rollouts = sampler.generate(random_requests([3, 20], copies=2))
    assert same_bits(rollouts, backward(learner, rollouts))
    return learner


def assert_same_gradients(actual, expected, tolerance):
    for name, gradient in actual.items():
        assert relative_error(gradient, expected[name]) < tolerance, name


def test_micro_batches_give_the_loss_and_gradient_of_the_unsplit_batch():
    results = []
    for tokens in (4, 100):
        learner, _ = trainer_for(tiny_config(f"learner.micro_batch_tokens={tokens}"))
        pair = [Rollout([1, 2], [3], []), Rollout([4], list(range(9)), [])]
        old = score(learner.policy, pair, 1.0, 100).logprobs
        pair = [Rollout(r.prompt_ids, r.response_ids, o) for r, o in zip(pair, old, strict=True)]
        assert backward(learner, pair, [-1.0, 0.0]).sums["loss"] == pytest.approx(0.1)
        results.append(gradients(learner))
    assert_same_gradients(*results, 1e-2)


def test_sharing_a_prompt_prefix_keeps_the_logprobs_and_the_gradient():
    results = []
    for tokens in (1, 1000):
        learner, sampler = trainer_for(tiny_config(f"learner.micro_batch_tokens={tokens}"))
        rollouts, computed = sampler.generate(random_requests([140, 129], copies=3)), []
        with before_forward(learner.policy, lambda ids, _, seen=computed: seen.append(len(ids))):
            assert same_bits(rollouts, backward(learner, rollouts))
        results.append((gradients(learner), sum(computed)))
    (shared, fewer), (separate, tokens) = results[::-1]
    assert tokens - fewer == 2 * 2 * 128
    assert_same_gradients(shared, separate, 2e-2)


def test_computing_logits_in_blocks_keeps_the_logprobs_and_the_gradient(monkeypatch):
    expected = gradients(after_backward())
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", {"cpu": 5 * 512, "cuda": 5 * 512})
    monkeypatch.setattr(head, "LOGIT_GRADIENTS_AT_ONCE", {"cpu": 10 * 512, "cuda": 10 * 512})
    assert_same_gradients(gradients(after_backward()), expected, 2e-2)


@pytest.mark.gpu
def test_the_sparse_embedding_gradient_equals_the_dense_one():
    # Megatron's kernel takes micro-batches of 3,073 to 8,192 tokens.
    ids = np.random.default_rng(0).integers(200, size=(40, 100))
    rollouts, results = [Rollout([1], row, [-5.0] * 100) for row in ids], []
    for by_rows in (True, False):
        learner, _ = trainer_for(tiny_config("learner.micro_batch_tokens=4096"))
        learner.policy.config.gradient_accumulation_fusion &= by_rows
        backward(learner, rollouts)
        assert learner.policy.embedding.word_embeddings.weight.grad_added_to_main_grad == by_rows
        results.append(gradients(learner)["embedding.word_embeddings.weight"])
    assert results[0].any()
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "frozen", ["*.layers.0.*", "*.gate_up.*,*.down.*", "*_attention.*,*norm*,e*,o*,*router*"]
)
def test_a_step_moves_exactly_the_weights_that_are_not_frozen(frozen):
    learner = after_backward(f"learner.freeze=[{frozen}]")
    before, trained = parameters(learner), gradients(learner).keys()
    learner.step(1e-2)
    moved = {name for name, now in parameters(learner).items() if not now.equal(before[name])}
    assert moved == trained != before.keys()
    assert_packed_follow_parameters(learner.policy)


@pytest.mark.parametrize(("pattern", "message"), [("mlp", "'mlp' matches no"), ("*", "every")])
def test_a_freeze_pattern_that_matches_nothing_or_all_is_refused(pattern, message):
    with pytest.raises(UserError, match=message):
        trainer_for(tiny_config(f"learner.freeze={pattern}"))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_gradient_is_skipped_and_reported(poison, capsys):
    learner = after_backward()
    before = parameters(learner)
    learner.policy.decoder.layers[0].mlp.down.weight.main_grad[0, 0, 0] = poison
    assert learner.step(1e-2).skipped
    assert "skipped" in capsys.readouterr().err
    assert all(now.equal(before[name]) for name, now in parameters(learner).items())
    for part in learner.optimizer.chained_optimizers:
        assert not any(state["exp_avg"].any() for state in part.optimizer.state.values())


def test_the_first_step_matches_adamw_on_the_clipped_gradient():
    learner = after_backward("optim.clip_grad=0.01", "optim.eps=1e-4", "optim.weight_decay=0.5")
    before, raw = parameters(learner), gradients(learner)
    norm = float(torch.cat([gradient.flatten() for gradient in raw.values()]).norm())
    assert learner.step(0.5).grad_norm == pytest.approx(norm, rel=1e-4)
    for name, now in parameters(learner).items():
        clipped, decay = raw[name] * 0.01 / norm, 0.75 if now.ndim > 1 else 1.0
        expected = before[name].float() * decay - 0.5 * clipped / (clipped.abs() + 1e-4)
        assert relative_error(now, expected) < 2**-8, name
