"""How the sampler serves the turns of episodes."""

import numpy as np
import pytest

from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.sampler import Sampler
from tests.support.episodes import assert_episodes_are_exact
from tests.support.models import admit_everything, backward, same_bits, trainer_for
from tests.support.runs import random_requests, tiny_config

TOOL_OUTPUT = [1, 2, 3]


class Turns:
    """Turns of fixed lengths. A `held` episode's tool answers once all others have ended."""

    max_prompt_tokens = 0

    def __init__(self, requests, lengths, held=()):
        self.requests, self.lengths, self.held = requests, lengths, set(held)
        self.turns = {}
        self.ready = []
        self.ended = set()

    def start(self, index):
        self.turns[index] = []
        self.ready.append(index)

    def deliver(self, index, turn, slot):
        self.turns[index].append(turn)
        self.ready.append(index)

    def poll(self, timeout):
        others_run = len(self.ended | self.held) < len(self.requests)
        waiting = [i for i in self.ready if i in self.held and self.turns[i] and others_run]
        ready, self.ready = [i for i in self.ready if i not in waiting], waiting
        return [(index, self.event(index)) for index in ready]

    def event(self, index):
        first, turns = self.requests[index], self.turns[index]
        ids = [id_ for turn in turns for id_ in (*turn.response_ids.tolist(), *TOOL_OUTPUT)]
        if len(turns) < len(self.lengths):
            return Request(first.prompt_ids, first.seed, self.lengths[len(turns)], ids)
        self.ended.add(index)
        logprobs = np.concatenate([[*turn.logprobs, 0, 0, 0] for turn in turns], dtype=np.float32)
        return Rollout(first.prompt_ids, ids[:-3], logprobs[:-3], "stop", logprobs[:-3] != 0)


@pytest.fixture(scope="module")
def learner():
    return trainer_for(tiny_config("model.layers=1"))[0]


def sampler_for(learner, *settings, pages=None):
    page_gb = 2 * 64 * learner.policy.architecture.kv_heads * 16 * 2 / 2**30
    room = [f"rollout.kv_cache_gb={pages * page_gb}"] if pages else []
    config = tiny_config("rollout.max_new_tokens=80", *settings, *room)
    return Sampler(learner.policy, config.rollout, ())


def test_a_later_turn_prefills_only_what_follows_its_last_full_page(learner):
    requests, sampler = random_requests([56]), sampler_for(learner)
    rollouts = sampler.generate(requests, episodes=Turns(requests, [9, 2]))
    assert sampler.counts.prefilled_tokens == 56 + (56 + 9 + 3 - 64)
    assert same_bits(rollouts, backward(learner, rollouts))
    # The eighth token has been drawn, but its keys are not in the page that it would fill.
    rollouts = sampler.generate(requests, episodes=Turns(requests, [8, 2]))
    assert sampler.counts.prefilled_tokens == 56 + (56 + 8 + 3)
    assert same_bits(rollouts, backward(learner, rollouts))


def test_an_episode_in_a_tool_blocks_no_other_and_keeps_its_pages_over_finished_ones(learner):
    requests = random_requests([60] * 6)
    sampler = sampler_for(learner, "rollout.max_requests=1", pages=4)
    rollouts = sampler.generate(requests, episodes=Turns(requests, [5, 1], held=[0]))
    assert sampler.counts.prefilled_tokens == 6 * (60 + 4)
    assert same_bits(rollouts, backward(learner, rollouts))


def test_evictions_and_the_prefix_cache_change_no_turn_even_of_identical_episodes(learner):
    requests = random_requests([60, 120], copies=2) * 2
    expected = sampler_for(learner).generate(requests, episodes=Turns(requests, [9, 3, 2]))
    assert same_bits(expected, backward(learner, expected))
    cramped = sampler_for(learner, "rollout.max_batch_tokens=50", pages=6)
    admit_everything(cramped)
    for sampler in (cramped, sampler_for(learner, "rollout.prefix_cache=false")):
        assert sampler.generate(requests, episodes=Turns(requests, [9, 3, 2], held=[1])) == expected


def test_episodes_in_workers_are_exact_with_drafts_and_an_fp8_cache():
    assert_episodes_are_exact("precision.kv_cache=fp8")
