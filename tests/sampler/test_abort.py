"""An abort frees the sequence's pages, and changes no other sequence's tokens or log-probs."""

import random

import pytest

from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.capacity import Capacity
from tests.support.models import admit_everything, policy_for
from tests.support.runs import random_requests, tiny_config

# Three groups of two. The second prompt takes several chunks, and the third fills one page.
REQUESTS = random_requests([5, 150, 64], copies=2)
SETTINGS = ("model.layers=1", "rollout.max_new_tokens=40", "rollout.max_batch_tokens=48")
CAPACITY = Capacity(requests=5, tokens=190)


@pytest.fixture(scope="module")
def policy():
    return policy_for(tiny_config(*SETTINGS))


@pytest.fixture(scope="module")
def expected(policy):
    return dict(enumerate(Sampler(policy, tiny_config(*SETTINGS).rollout, ()).generate(REQUESTS)))


def finish(sampler):
    finished = {}
    while sampler.is_busy():
        finished |= sampler.step()
    return finished


@pytest.mark.parametrize("prefix_cache", [True, False], ids=["prefix-cache", "no-prefix-cache"])
@pytest.mark.parametrize(
    ("key", "sampled", "freed_pages"),
    [(5, None, 0), (4, 0, 0), (2, 0, 2), (0, 2, 1)],
    ids=["waiting", "queued-for-prefill", "between-prefill-chunks", "decoding"],
)
def test_aborting_a_sequence_frees_its_pages_and_changes_no_other(
    policy, expected, prefix_cache, key, sampled, freed_pages
):
    config = tiny_config(*SETTINGS, f"rollout.prefix_cache={prefix_cache}").rollout
    sampler = Sampler(policy, config, ())
    with sampler.running(CAPACITY, config):
        scheduler = sampler.scheduler
        all_pages = scheduler.free_pages
        for index, request in enumerate(REQUESTS):
            sampler.submit(index, request)
        assert sampler.step() == sampler.step() == {}
        admitted = {seq.key: seq.sampled_tokens for seq in scheduler.admitted.values()}
        assert admitted.get(key) == sampled

        free_pages = scheduler.free_pages
        sampler.abort([key])
        assert scheduler.free_pages - free_pages == freed_pages
        assert finish(sampler) == {other: expected[other] for other in expected if other != key}
        assert scheduler.free_pages == all_pages


@pytest.mark.parametrize("seed", range(4))
def test_aborts_at_random_steps_among_evictions_leak_no_page_and_change_no_bit(
    policy, expected, seed
):
    page_gib = 2 * 64 * policy.architecture.kv_heads * 16 * 2 / 2**30
    config = tiny_config(*SETTINGS, f"rollout.kv_cache_gb={6 * page_gib}").rollout
    sampler, rng, finished = Sampler(policy, config, ()), random.Random(seed), {}
    admit_everything(sampler)
    with sampler.running(CAPACITY, config):
        for index, request in enumerate(REQUESTS):
            sampler.submit(index, request)
        for _ in range(12):
            finished |= sampler.step()
            # An aborted request is submitted again, so it may meet what it left in the cache.
            unfinished = sorted(expected.keys() - finished.keys())
            keys = [key for key in unfinished if rng.random() < 0.2]
            sampler.abort(keys)
            for key in keys:
                sampler.submit(key, REQUESTS[key])
        assert finished | finish(sampler) == expected
        assert sampler.scheduler.free_pages == 5
    assert sampler.counts.evictions > 0


def test_aborting_everything_leaves_an_idle_sampler_that_can_go_on(policy, expected):
    config = tiny_config(*SETTINGS).rollout
    sampler = Sampler(policy, config, ())
    with sampler.running(CAPACITY, config):
        all_pages = sampler.scheduler.free_pages
        for index, request in enumerate(REQUESTS):
            sampler.submit(index, request)
        sampler.step()
        sampler.abort(range(len(REQUESTS)))
        assert not sampler.is_busy()
        assert sampler.scheduler.free_pages == all_pages
        sampler.submit(2, REQUESTS[2])
        assert finish(sampler) == {2: expected[2]}


def test_a_rollout_that_fails_half_way_leaves_nothing_for_the_next(policy, expected):
    sampler = Sampler(policy, tiny_config(*SETTINGS).rollout, ())
    with pytest.raises(ZeroDivisionError):
        sampler.generate(REQUESTS, on_progress=lambda _: 1 / 0)
    assert sampler.generate(REQUESTS) == list(expected.values())
