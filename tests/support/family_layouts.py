"""Compare families with one rank: `torchrun -m tests.support.family_layouts FOLDER CASE...`.

A case is FAMILY:TP,EP,PP. FOLDER holds each family's model, and what one rank gave for it.
"""

import sys
from pathlib import Path

import torch

from megatron_fp4.parallel import world
from megatron_fp4.training.health import Health
from megatron_fp4.weights.shards import shards_of
from tests.support.layouts import whole_gradients
from tests.support.models import assert_packed_follow_parameters, backward, same_bits, trainer_for
from tests.support.runs import random_requests, tiny_config

REQUESTS = random_requests([70, 5], copies=2)
# Prompts, and then responses, that end before, on and after a delta-net's chunk edge.
ROUND_AN_EDGE = random_requests([61, 62, 63, 64, 65])


def results(model, tp=1, ep=1, pp=1):
    layout = (f"parallel.tp={tp}", f"parallel.ep={ep}", f"parallel.pp={pp}", f"rollout.ep={ep}")
    sizes = ("rollout.max_new_tokens=3", "rollout.max_batch_tokens=64")
    config = tiny_config(f"model.path={model}", *layout, *sizes, f"learner.recompute={tp > 1}")
    learner, sampler = trainer_for(config)
    has_delta_nets = not learner.policy.architecture.shares_prefixes
    rollouts = sampler.generate(REQUESTS + ROUND_AN_EDGE * has_delta_nets)
    health = Health(learner.policy)
    with health.watching():
        assert same_bits(rollouts, backward(learner, rollouts))
    assert ("experts/max_load" in health.metrics()) != learner.policy.architecture.is_dense
    return learner, sampler, {"rollouts": rollouts, "gradients": whole_gradients(learner)}


def check(folder, family, layout):
    expected = torch.load(folder / f"{family}.pt", weights_only=False)
    learner, sampler, found = results(folder / family, *layout)
    assert found["rollouts"] == expected["rollouts"]
    for shard in shards_of(learner.policy):
        if shard.parameter.trainable:
            name = shard.parameter.name
            whole, ours = expected["gradients"][name], found["gradients"][name]
            share = whole[shard.rows]
            # A delta-net's per-head vectors have four elements, whose terms may nearly cancel.
            tolerance = 0.03 if whole.numel() > 4 else 0.06
            assert (ours[: len(share)] - share).norm() < tolerance * whole.norm(), name

    learner.step(1e-2)
    assert_packed_follow_parameters(learner.policy)
    rollouts = sampler.generate(REQUESTS[2:])
    assert rollouts != found["rollouts"][2:4]
    assert same_bits(rollouts, backward(learner, rollouts))


if __name__ == "__main__":
    for case in sys.argv[2:]:
        family, layout = case.split(":")
        check(Path(sys.argv[1]), family, map(int, layout.split(",")))
        if world.gather(True) and world.rank() == 0:
            print("equal for", case, flush=True)
