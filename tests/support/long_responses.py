"""Responses that cross a segment's edge under every speed-up, at one layout or several.

`torchrun -m tests.support.long_responses FILE TP,EP,PP,ROLLOUT_EP,KV_CACHE...`
"""

import sys
from dataclasses import replace

import torch

from megatron_fp4.parallel import world
from megatron_fp4.sampler import Sampler
from megatron_fp4_kernels.runtime.sizes import KEY_SEGMENT
from tests.support.models import admit_everything, backward, policy_for, same_bits, trainer_for
from tests.support.numbers import GPU
from tests.support.runs import random_requests, tiny_config
from tools.benchmarks.stand_in_drafter import StandInDrafter

NEW_TOKENS = 40
# One group crosses the edge as it decodes. The other shares a whole segment, and ends early.
REQUESTS = [
    replace(request, seed=seed, max_new_tokens=None if seed < 2 else 20 + seed)
    for seed, request in enumerate(random_requests([KEY_SEGMENT - 36, KEY_SEGMENT + 50], copies=2))
]


def config_for(tp=1, ep=1, pp=1, rollout_ep=1, kv_cache="bf16", *settings):
    layout = (
        f"parallel.tp={tp}",
        f"parallel.ep={ep}",
        f"parallel.pp={pp}",
        f"rollout.ep={rollout_ep}",
    )
    lengths = (f"rollout.max_new_tokens={NEW_TOKENS}", "rollout.max_batch_tokens=600")
    return tiny_config(*layout, *lengths, f"precision.kv_cache={kv_cache}", *settings)


def plain_rollouts(kv_cache):
    config = config_for(1, 1, 1, 1, kv_cache, "rollout.draft_tokens=0", "rollout.cuda_graphs=false")
    return Sampler(policy_for(config), config.rollout, ()).generate(REQUESTS)


def check(expected, *layout):
    learner, roomy = trainer_for(config_for(*layout))
    drafter = StandInDrafter(expected, 0.7, roomy.config.draft_tokens)
    roomy.drafter = drafter
    assert roomy.generate(REQUESTS) == expected
    assert same_bits(expected, backward(learner, expected))
    assert any(world.gather(roomy.counts.decoded_tokens > roomy.counts.decode_steps))
    assert any(world.gather(roomy.counts.graph_replays > 0)) == GPU

    # Ten pages hold a group's prompt and a page for each of its responses, but not their growth.
    page_gib = max(world.gather(roomy.runner.cache.page_bytes)) / 2**30
    settings = roomy.config.model_copy(update={"kv_cache_gb": 11.5 * page_gib})
    cramped = Sampler(learner.policy, settings, (), drafter=drafter)
    admit_everything(cramped)
    assert cramped.generate(REQUESTS) == expected
    assert any(world.gather(cramped.counts.evictions))


if __name__ == "__main__":
    one_rank = torch.load(sys.argv[1], weights_only=False)
    for layout in sys.argv[2:]:
        *sizes, kv_cache = layout.split(",")
        check(one_rank[kv_cache], *map(int, sizes), kv_cache)
        if world.gather(True) and world.rank() == 0:
            print("equal at", layout, flush=True)
