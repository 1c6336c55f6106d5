"""What the ranks do for each other in a rollout. One pair of processes runs all the checks."""

import os

import torch

from megatron_fp4.diagnostics.align.aligner import Aligner, first_step
from megatron_fp4.parallel import world
from megatron_fp4.sampler import Sampler, model_runner
from megatron_fp4.weights.source import find_model
from tests.support.episodes import DELEGATING, assert_episodes_are_exact
from tests.support.models import backward, policy_for, same_bits, trainer_for
from tests.support.runs import random_requests, run_ranks, tiny_config


def check_that_the_gathered_experts_follow_the_weights():
    learner, gathering = trainer_for(tiny_config("parallel.ep=2", "precision.bf16_last_layers=1"))
    sharded = Sampler(learner.policy, tiny_config("rollout.ep=2").rollout, ())
    requests, history = random_requests([5, 9], copies=2), []
    for _ in range(2):
        learner.policy.traffic.take()
        rollouts = gathering.generate(requests)
        assert learner.policy.traffic.dispatch_bytes == 0 < gathering.experts.gathered_bytes
        assert not gathering.experts.weights
        assert rollouts not in history
        assert rollouts == sharded.generate(requests)
        assert same_bits(rollouts, backward(learner, rollouts))
        learner.step(1e-2)
        history.append(rollouts)


def check_that_a_step_whose_combine_overflows_is_repeated():
    config = tiny_config("parallel.ep=2", "rollout.ep=2")
    policy, requests = policy_for(config), random_requests([3] * 24)
    with torch.no_grad():  # Every token now picks the two experts of rank 0.
        policy.moe_blocks[1].router.weight.zero_()
    expected = Sampler(policy, tiny_config("rollout.ep=1").rollout, ()).generate(requests)
    # Between two ranks, the default of twice the even share could never overflow.
    model_runner._MIN_CAPACITY_FACTOR = 1
    sampler = Sampler(policy, config.rollout, ())
    assert sampler.generate(requests) == expected
    assert sampler.counts.overflows == 1


def check_that_a_replica_that_runs_out_of_work_steals_waiting_groups():
    config = tiny_config("rollout.max_requests=2")
    policy, requests = policy_for(config), random_requests([4] * 6, copies=2)
    expected = Sampler(policy, tiny_config().rollout, ()).generate(requests)
    sampler, store, finished = Sampler(policy, config.rollout, ()), world.new_store(), []

    def hold_rank_1_back(index, _rollout):
        finished.append(index)
        if world.rank() == 1:
            store.wait(["rank 0 has done all the rest"])
        elif len(finished) == len(requests) - 2:
            store.set("rank 0 has done all the rest", "")

    assert sampler.generate(requests, on_finish=hold_rank_1_back) == expected
    assert world.gather(sampler.counts.stolen_requests) == [4, 0]


def check_that_episodes_are_the_same_at_every_layout_whatever_their_delays():
    os.environ["MOST_DELAY_S"] = "0.05"
    layouts = ((), ("parallel.tp=2",), ("parallel.pp=2",), ("parallel.ep=2", "rollout.ep=2"))
    first, *others = (assert_episodes_are_exact(*layout) for layout in layouts)
    assert others == [first] * 3


def check_that_every_replica_serves_the_endpoint_and_gives_the_same_sequences():
    os.environ["MOST_DELAY_S"] = "0.05"

    def sample(*layout):
        config = tiny_config(*DELEGATING, "data.train=task:next-digit", *layout)
        source = find_model(config.model)
        with first_step(config, source) as (requests, play):
            aligner = Aligner(policy_for(config), config, source.eos_ids, play=play)
            comparison = aligner.compare(aligner.sample(requests))
        assert comparison.equal
        assert len(comparison.rollouts) >= 3 * len(requests)
        return comparison.rollouts

    assert sample() == sample("parallel.tp=2")


CHECKS = [check for name, check in dict(globals()).items() if name.startswith("check_")]


def test_ranks_gather_experts_repeat_overflowed_steps_and_steal_work():
    output = run_ranks(2, "tests.sampler.test_ranks").stdout
    assert [check.__name__ for check in CHECKS if check.__name__ not in output] == []


if __name__ == "__main__":
    for check in CHECKS:
        check()
        print(check.__name__, flush=True)
