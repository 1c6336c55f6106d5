"""Decode with all experts on one GPU, against the memory-bandwidth bounds of `decode.describe`."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from megatron_fp4.sampler import Sampler
from tools.benchmarks import measure
from tools.benchmarks.decode import Workload, describe, time_decode
from tools.benchmarks.measure import RECIPES, Row

SIZES = ("8", "64")


def run(arguments: Namespace) -> Iterator[Row]:
    workloads = [Workload.parse(size) for size in arguments.sizes or SIZES]
    for recipe in arguments.recipes or RECIPES:
        yield from _run_recipe(recipe, workloads, arguments)


def _run_recipe(recipe: str, workloads: list[Workload], arguments: Namespace) -> Iterator[Row]:
    policy, config = measure.sampling_model(f"precision.recipe={recipe}", *arguments.overrides)
    for workload in workloads:
        measure.release_memory()
        requests = workload.requests(policy.architecture.vocab_size)
        decode = time_decode(
            partial(Sampler, policy, eos_ids=()), config.rollout, requests, arguments.profile
        )
        yield {
            "recipe": recipe,
            **describe(policy, workload, decode, arguments.bandwidth),
            "prefill s": decode.prefill_seconds,
            "mismatch": measure.scored_mismatch(policy, decode.rollouts),
        }
