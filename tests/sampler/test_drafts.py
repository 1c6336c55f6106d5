import numpy as np

from megatron_fp4.config.model import PrecisionConfig
from megatron_fp4.families.drafter import DrafterShape
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.decode_plan import MIN_STEPS
from megatron_fp4.sampler.drafters.budget import DraftBudget
from megatron_fp4.weights.source import find_model
from tests.support.models import policy_for
from tests.support.runs import random_requests, tiny_config
from tools.benchmarks.measure import QWEN3_30B_A3B


def test_ngrams_save_steps_on_repetitive_text_and_change_no_stop_token_or_bit():
    config = tiny_config(
        "model.vocab_size=8", "rollout.max_new_tokens=90", "rollout.temperature=0.4"
    )
    policy, requests = policy_for(config), random_requests([5, 9], copies=3, vocabulary=8)
    plain = config.rollout.model_copy(update={"draft_tokens": 0})
    endless = Sampler(policy, plain, ()).generate(requests)
    # The token whose first appearance is latest, so that it comes among drafts.
    firsts = [(list(r.response_ids).index(t), int(t)) for r in endless for t in set(r.response_ids)]
    place, stop = max(firsts)
    assert place > 1 + 2 * MIN_STEPS
    for stop_ids in ((), (stop,)):
        drafting = Sampler(policy, config.rollout, stop_ids)
        assert drafting.generate(requests) == Sampler(policy, plain, stop_ids).generate(requests)
        assert drafting.counts.decoded_tokens > drafting.counts.decode_steps


def test_drafts_are_made_only_where_the_cost_model_predicts_a_gain():
    def choice(right, batch):
        architecture = find_model(tiny_config(*QWEN3_30B_A3B).model).architecture
        budget = DraftBudget(architecture, PrecisionConfig(), max_drafts=3)
        budget.record(steps=100, guessed=100, hit=right)
        return budget.choose(np.full(batch, 1000))

    assert choice(right=90, batch=1) == 3
    assert choice(right=30, batch=1) > 0
    assert choice(right=30, batch=1024) == 0
    assert choice(right=3, batch=1) == choice(right=0, batch=1) == 0


def test_the_cost_model_counts_the_learned_drafter():
    architecture = find_model(tiny_config(*QWEN3_30B_A3B).model).architecture
    shape = DrafterShape.new(architecture)

    def choice(right, *drafter):
        budget = DraftBudget(architecture, PrecisionConfig(), 3, *drafter)
        budget.record(steps=100, guessed=100, hit=right)
        return budget.choose(np.full(64, 8000))

    assert choice(70, shape) == 3 and choice(2, shape) == 0
    # Under TP the whole drafter weighs more against a rank's shard of the policy.
    assert choice(40, shape, 8) < choice(40)
