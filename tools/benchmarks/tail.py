"""Decode with a long tail of response lengths, against equal lengths, and with drafts.

Lengths are log-normal with a median of 1,500, a σ of 0.9 and a cap of 8,192. Each timing covers a
whole `generate` after a short warm-up, and includes capturing any graphs that it is first to use.
"""

import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from megatron_fp4.errors import MismatchError
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.drafters import Drafter
from tools.benchmarks import measure
from tools.benchmarks.decode import Workload
from tools.benchmarks.measure import Row
from tools.benchmarks.stand_in_drafter import StandInDrafter

_MEDIAN, _SIGMA, _CAP = 1500, 0.9, 8192


def run(arguments: Namespace) -> Iterator[Row]:
    policy, config = measure.sampling_model(
        f"rollout.max_new_tokens={_CAP + 1}", *arguments.overrides
    )
    workload = Workload.parse((arguments.sizes or ["64x256/8"])[0])
    requests = workload.requests(policy.architecture.vocab_size)
    lengths = np.random.default_rng(0).lognormal(np.log(_MEDIAN), _SIGMA, workload.batch)
    lengths = np.minimum(lengths, _CAP).astype(int) + 1
    drafts = config.rollout.draft_tokens

    def sample(
        lengths: Sequence[int], drafts: int, drafter: Drafter | None = None
    ) -> tuple[list[Rollout], Row]:
        measure.release_memory()
        settings = config.rollout.model_copy(update={"draft_tokens": drafts})
        sampler = Sampler(policy, settings, (), workload.context + max(lengths), drafter)
        sampler.generate(_limited(requests, [3] * len(requests)))
        start = time.perf_counter()
        rollouts = sampler.generate(_limited(requests, lengths))
        seconds, counts = time.perf_counter() - start, sampler.counts
        return rollouts, {
            "tokens": sum(lengths),
            "seconds": seconds,
            "tokens/s": sum(lengths) / seconds,
            "tokens a step": counts.decoded_tokens / counts.decode_steps,
        }

    rollouts, equal = sample([int(lengths.mean())] * len(lengths), 0)
    yield {
        "lengths": "equal",
        "drafts": "none",
        **equal,
        "mismatch": measure.scored_mismatch(policy, rollouts),
    }
    expected, plain = sample(lengths.tolist(), 0)
    mismatch = measure.scored_mismatch(policy, expected)
    against = {"against equal": float(plain["tokens/s"]) / float(equal["tokens/s"])}
    yield {"lengths": "log-normal", "drafts": "none", **plain, "mismatch": mismatch, **against}
    for name, drafter in (
        ("right half the time", StandInDrafter(expected, 0.5, drafts)),
        ("n-grams", None),
    ):
        rollouts, drafted = sample(lengths.tolist(), drafts, drafter)
        if rollouts != expected:
            raise MismatchError("Drafts changed a token or a log-prob, so the timing is invalid.")
        against = {"against no drafts": float(plain["seconds"]) / float(drafted["seconds"])}
        yield {"lengths": "log-normal", "drafts": name, **drafted, "mismatch": mismatch, **against}


def _limited(requests: list[Request], lengths: Sequence[int]) -> list[Request]:
    return [replace(r, max_new_tokens=n) for r, n in zip(requests, lengths, strict=True)]
