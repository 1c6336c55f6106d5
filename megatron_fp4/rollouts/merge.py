"""All-gather the rollouts that the ranks have sampled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Request, Rollout, TokenIds


def merge_rollouts(requests: Sequence[Request], own: Mapping[int, Rollout]) -> list[Rollout]:
    """Return the rollout of each request, in order, on every rank.

    own: this rank's rollouts by request index. Each index must be on exactly one rank.

    A prompt is sent only if its episode has changed it, and a mask only if it is not all true.
    """
    ids = world.merge_arrays({i: r.response_ids for i, r in own.items()}, np.int32)
    logprobs = world.merge_arrays({i: r.logprobs for i, r in own.items()}, np.float32)
    prompts: dict[int, TokenIds] = {}  # A group's requests share one list, and so one array.
    for request in requests:
        if id(request.prompt_ids) not in prompts:
            prompts[id(request.prompt_ids)] = np.asarray(request.prompt_ids, np.int32)
    given = [prompts[id(request.prompt_ids)] for request in requests]
    metadata = world.merge({i: _metadata(rollout, given[i]) for i, rollout in own.items()})
    return [
        Rollout(prompt if changed is None else changed, tokens, values, *rest)
        for prompt, tokens, values, (changed, *rest) in zip(
            given, ids, logprobs, metadata, strict=True
        )
    ]


def _metadata(rollout: Rollout, given: TokenIds) -> tuple[Any, ...]:
    """Return the prompt, or None if it is the `given` one, the finish reason and the mask."""
    changed = None if np.array_equal(rollout.prompt_ids, given) else rollout.prompt_ids
    return changed, rollout.finish_reason, rollout.response_mask.all() or rollout.response_mask
