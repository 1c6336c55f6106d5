"""Measure the time and memory that CPU ranks need to merge a step's rollouts.

`torchrun --standalone --nproc-per-node 2 tools/bench_merge.py`
"""

import resource
import time

import numpy as np
import psutil

from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.config.model import ParallelConfig

# The examples' step at its longest: 21 million tokens.
PROMPTS, GROUP_SIZE, PROMPT_TOKENS, RESPONSE_TOKENS = 64, 16, 2048, 20480


def main() -> None:
    import_megatron()
    from megatron_fp4.parallel import world
    from megatron_fp4.rollouts.merge import merge_rollouts
    from megatron_fp4.rollouts.record import Request, Rollout

    world.start(ParallelConfig())
    generator = np.random.default_rng(0)
    prompts = generator.integers(150_000, size=(PROMPTS, PROMPT_TOKENS)).tolist()
    requests = [Request(ids, seed) for ids in prompts for seed in range(GROUP_SIZE)]
    resident = psutil.Process().memory_info().rss
    local = {
        index: Rollout(
            requests[index].prompt_ids,
            generator.integers(150_000, size=RESPONSE_TOKENS),
            -generator.random(RESPONSE_TOKENS, np.float32),
        )
        for index in range(world.rank(), len(requests), world.size())
    }
    world.barrier()
    start = time.perf_counter()
    merged = merge_rollouts(requests, local)
    seconds = time.perf_counter() - start
    assert all(merged[index] == rollout for index, rollout in local.items())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    tokens = sum(len(rollout.response_ids) for rollout in merged)
    print(
        f"rank {world.rank()}: {tokens:,} tokens in {seconds:.2f} s; "
        f"its local rollouts and the merge took {(peak - resident) / 2**30:.2f} GiB"
    )
    world.leave()


if __name__ == "__main__":
    main()
