"""Sample episodes from a tiny model: `torchrun -m tests.support.episodes TP,EP,PP...`."""

import sys
from dataclasses import replace

from megatron_fp4.episodes.runner import open_episodes
from megatron_fp4.parallel import world
from megatron_fp4.sampler import Sampler
from megatron_fp4.weights.source import find_model
from tests.support.grading import PROMPT
from tests.support.models import backward, same_bits, trainer_for
from tests.support.numbers import GPU
from tests.support.runs import ROOT, random_requests, tiny_config

AGENTS = f"{ROOT}/tests/support/agents.py"
CONVERSING = (f"rollout.episode={AGENTS}:converse", "rollout.max_new_tokens=60")
API_AGENTS = f"{ROOT}/tests/support/api_agents.py"
DELEGATING = (f"rollout.episode={API_AGENTS}:delegate", "rollout.max_new_tokens=20")


def assert_episodes_are_exact(*settings):
    """Check that sampler and learner agree on episodes, and return the rollouts.

    One token id in eight is a stop token. `converse` cuts the other turns with `max_tokens`.
    """
    config = tiny_config(*CONVERSING, "rollout.max_batch_tokens=64", *settings)
    learner, _ = trainer_for(config)
    sampler = Sampler(learner.policy, config.rollout, tuple(range(0, 256, 8)))
    requests = random_requests([58, 5], copies=4)
    prompts = [replace(PROMPT, ids=request.prompt_ids) for request in requests]
    with open_episodes(config, find_model(config.model)) as (runner, _):
        episodes = runner.play(prompts, requests, config.rollout)
        rollouts = sampler.generate(requests, episodes=episodes)
    assert len({rollout.sampled_tokens for rollout in rollouts}) > 3
    assert sum(not rollout.response_mask.all() for rollout in rollouts) > 3
    assert any(world.gather(sampler.counts.graph_replays)) == GPU
    assert same_bits(rollouts, backward(learner, rollouts))
    return rollouts


if __name__ == "__main__":
    results = []
    for layout in sys.argv[1:]:
        tp, ep, pp = layout.split(",")
        sizes = (f"parallel.tp={tp}", f"parallel.ep={ep}", f"parallel.pp={pp}", f"rollout.ep={ep}")
        results.append(assert_episodes_are_exact(*sizes))
        assert results[-1] == results[0]
        print("equal at", layout, flush=True)
