import pytest

from megatron_fp4.errors import UserError
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.capacity import Capacity
from tests.support.models import backward, policy_for, projections, same_bits, trainer_for
from tests.support.runs import random_requests, tiny_config


def test_either_stop_token_ends_a_response_and_is_trained_on():
    learner, endless = trainer_for(tiny_config())
    requests = random_requests([4, 9, 7])
    first, second, third = (rollout.response_ids.tolist() for rollout in endless.generate(requests))
    stops = (first[2], second[-1])
    assert sum(token in stops for token in first + second + third) == 2

    rollouts = Sampler(learner.policy, learner.config.rollout, stops).generate(requests)
    assert [rollout.response_ids.tolist() for rollout in rollouts] == [first[:3], second, third]
    assert [rollout.finish_reason for rollout in rollouts] == ["stop", "stop", "length"]
    scores = backward(learner, rollouts)
    assert [len(row) for row in scores.logprobs] == [3, 6, 6]
    assert same_bits(rollouts, scores)


def test_a_stop_token_that_is_also_the_padding_is_scored():
    learner, _ = trainer_for(tiny_config("model.vocab_size=3", "rollout.max_new_tokens=40"))
    requests = random_requests([3], copies=4, vocabulary=3)
    rollouts = Sampler(learner.policy, learner.config.rollout, (0,)).generate(requests)
    assert [rollout.response_ids[-1] for rollout in rollouts] == [0] * 4
    assert same_bits(rollouts, backward(learner, rollouts))


def test_each_response_of_a_group_has_its_own_noise():
    config = tiny_config()
    sampler = Sampler(policy_for(config), config.rollout, ())
    rollouts = sampler.generate(random_requests([6], copies=8))
    assert len({tuple(rollout.response_ids) for rollout in rollouts}) == 8


def test_greedy_decoding_reports_logprobs_at_temperature_one():
    config, requests = tiny_config(), random_requests([6], copies=2)
    sampler = Sampler(policy_for(config), config.rollout, ())
    greedy = sampler.generate(requests, tiny_config("rollout.temperature=0").rollout)
    assert greedy == sampler.generate(requests, tiny_config("rollout.top_k=1").rollout)
    assert greedy[0] == greedy[1]
    assert max(greedy[0].logprobs) < -0.1


def test_between_rollouts_the_sampler_holds_no_kv_cache_and_no_bf16_experts():
    config = tiny_config()
    sampler, held = Sampler(policy_for(config), config.rollout, ()), []
    sampler.generate(
        random_requests([6]),
        None,
        lambda _: held.append(sampler.runner.cache.nbytes),
    )
    assert min(held) > 0
    assert sampler.runner.cache.nbytes == 0
    assert [p.weight.numel() for p in projections(sampler.policy)] == [0] * 4


def test_a_response_ends_at_the_models_last_position():
    config = tiny_config("model.hf_overrides={max_position_embeddings: 10}")
    sampler = Sampler(policy_for(config), config.rollout, ())
    (rollout,) = sampler.generate(random_requests([8]))
    assert (len(rollout.response_ids), rollout.finish_reason) == (2, "length")
    with pytest.raises(UserError, match=r"10 tokens.*10 positions"):
        sampler.generate(random_requests([10]))


def test_a_cache_too_small_for_one_sequence_is_refused():
    config = tiny_config("rollout.kv_cache_gb=1e-5")
    with pytest.raises(UserError, match=r"Raise rollout\.kv_cache_gb"):
        Sampler(policy_for(config), config.rollout, ()).generate(random_requests([200]))


def test_a_request_may_join_while_others_decode_and_comes_back_when_it_is_done():
    config, requests = tiny_config("rollout.max_new_tokens=40"), random_requests([6, 9])
    sampler = Sampler(policy_for(config), config.rollout, ())
    expected, finished = sampler.generate(requests), []
    with sampler.running(Capacity(requests=2, tokens=49), config.rollout):
        sampler.submit(10, requests[0])
        assert sampler.step() == sampler.step() == {}
        sampler.submit(11, requests[1])
        while sampler.is_busy():
            finished += sampler.step().items()
    assert dict(finished) == {10: expected[0], 11: expected[1]}
