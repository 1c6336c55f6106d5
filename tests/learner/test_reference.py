import pytest
import torch

from megatron_fp4 import UserError
from megatron_fp4.learner.forward import summed_kl
from megatron_fp4.learner.loss import distillation_loss
from megatron_fp4.learner.packing import pack
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4_kernels.attention import PREFIX_UNIT
from tests.support.models import policy_for, reference_for, trainer_for
from tests.support.numbers import float64_kl, relative_error
from tests.support.runs import tiny_config

VOCABULARY = "model.vocab_size=301"
PROMPT = [5, 300] * PREFIX_UNIT
ROLLOUTS = [
    Rollout(PROMPT, [1, 2, 3, 4, 5], response_mask=[True, False, False, True, True]),
    Rollout(PROMPT, [9, 8]),
    Rollout([7], [6, 300, 4]),
]
TEACHERS = {
    "itself": (),
    "a dense model with fewer rows": ("model.family=qwen2", "model.vocab_size=250"),
    "delta-nets, which share no prompt": (
        "model.family=qwen3_5_moe_text",
        "model.hf_overrides={layer_types: [linear_attention, full_attention], "
        "linear_key_head_dim: 16, linear_value_head_dim: 16}",
    ),
}


@pytest.fixture(scope="module")
def learner():
    return trainer_for(tiny_config(VOCABULARY, f"learner.micro_batch_tokens={len(PROMPT) + 6}"))[0]


def logits(model, rollout):
    """Return all the logits at the sampled tokens of one rollout, which runs alone."""
    batch = pack([rollout], [0], 1)
    context = ForwardContext(
        positions=batch.positions, sequences=batch.sequences, moe=model.moe_context()
    )
    hidden = model.hidden_states(batch.tokens, context)[batch.rows, 0].double()
    return hidden @ model.head_weight[: model.architecture.vocab_size].detach().double().T


@pytest.mark.parametrize("name", TEACHERS)
def test_the_distillation_loss_and_its_gradient_match_plain_pytorch(learner, name):
    config = tiny_config(VOCABULARY, *TEACHERS[name], "precision.recipe=bf16")
    policy, teacher = learner.policy, policy_for(config)
    shared = min(teacher.architecture.vocab_size, 301)
    rollouts = [
        Rollout(r.prompt_ids % shared, r.response_ids % shared, response_mask=r.response_mask)
        for r in ROLLOUTS
    ]
    loss = distillation_loss(rollouts, 0.25)
    scores = learner.backward(rollouts, 0.5, loss, reference_for(policy, config))
    layers = [p for p in policy.decoder.parameters() if p.requires_grad]
    actual = torch.cat([p.main_grad.flatten() for p in layers])

    learner.wrapped.zero_grad_buffer()
    kl = [
        float64_kl(*(logits(m, r)[:, :shared] / 0.5 for m in (policy, teacher)), 0.25).sum()
        for r in rollouts
    ]
    (sum(kl) / 8).backward()
    assert scores.kl == pytest.approx([x.item() for x in kl], rel=1e-4)
    assert scores.sums["loss"] == pytest.approx(sum(kl).item() / 8, rel=1e-4)
    assert relative_error(actual, torch.cat([p.main_grad.flatten() for p in layers])) < 0.02


def test_only_the_references_head_is_on_the_device_with_the_gradients(learner, monkeypatch):
    def held():
        return {n for n, m in reference.model.named_weights() if m.weight.untyped_storage().size()}

    def restore_and_look(**options):
        seen.append(held())
        restore(**options)

    reference, seen = reference_for(learner.policy, learner.config), []
    restore = learner.wrapped.restore_grad_buffers
    monkeypatch.setattr(learner.wrapped, "restore_grad_buffers", restore_and_look)
    before = held()
    learner.backward(ROLLOUTS, 1.0, distillation_loss(ROLLOUTS, 0.0), reference)
    assert (before, *seen, held()) == (set(), {"output_layer.weight"}, set())


@pytest.mark.parametrize(("recipe", "is_zero"), [("bf16", False), ("nvfp4", True)])
def test_the_starting_model_diverges_only_from_a_reference_in_another_precision(recipe, is_zero):
    settings = ("precision.kv_cache=fp8", "precision.bf16_last_layers=1")
    config = tiny_config(VOCABULARY, *settings, f"reference.recipe={recipe}")
    policy = policy_for(config)
    kl = summed_kl(policy, reference_for(policy, config), ROLLOUTS, 1.0, 64)
    assert [value == 0 for value in kl] == [is_zero] * 3


def test_a_sequence_beyond_the_references_positions_is_refused(learner):
    config = tiny_config(VOCABULARY, "model.hf_overrides={max_position_embeddings: 64}")
    with pytest.raises(UserError, match="the reference model only 64 positions"):
        summed_kl(learner.policy, reference_for(learner.policy, config), ROLLOUTS, 1.0, 64)
