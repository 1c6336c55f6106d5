"""One card's share of a step of examples/qwen3-30b-a3b-8xh100.yaml: its rollout and its update.

The model has a quarter of the layers and the vocabulary, and the KV cache a quarter of its room.
Eight prompts have 16 responses each. A group's median length is log-normal, and so is each
response's length about that median. `--recipes` picks among the rollout with either cache, the
update, and `dynamic`: dynamic sampling with the FP8 cache, if every third group has equal rewards.
"""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron_fp4 import Config, load_config
from megatron_fp4.config.recompute import Levels
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.dtypes import BF16, FP8, NVFP4
from megatron_fp4.learner.loss import Example
from megatron_fp4.model.hooks import wrapped
from megatron_fp4.model.policy import Policy
from megatron_fp4.plan.card import CARD_GIB
from megatron_fp4.plan.sizes import GIB
from megatron_fp4.plan.stage import Stage, stages_of
from megatron_fp4.rewards import Grade
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.admission import Admission
from megatron_fp4.tasks.dynamic_sampling import is_informative
from megatron_fp4.tasks.selection import Candidates, FirstInformative
from megatron_fp4.terminal import say
from megatron_fp4.weights.source import find_model
from tools.benchmarks import measure
from tools.benchmarks.measure import Row
from tools.benchmarks.networks import RANKS
from tools.benchmarks.updates import Updates, learner_config

Lengths = NDArray[np.int64]

_EXAMPLE = Path(__file__).parents[2] / "examples/qwen3-30b-a3b-8xh100.yaml"
_PARTS = ("fp8", "bf16", "update", "dynamic")
_GROUPS, _GROUP_SIZE, _PROMPT_TOKENS, _MAX_NEW_TOKENS = 8, 16, 200, 20480
LONGEST = _PROMPT_TOKENS + _MAX_NEW_TOKENS
_MEDIAN, _SIGMA_BETWEEN_GROUPS, _SIGMA_IN_GROUP = 6000, 0.6, 0.45
_SHARE = ("model.layers=12", "model.vocab_size=38016", "rollout.kv_cache_gb=9.85")
_EARLIER_STEPS = 8
_RESAMPLE_ROUNDS = 2
_BATCH_EDGES = (0, 4, 16, 48, _GROUPS * _GROUP_SIZE)


def run(arguments: Namespace) -> Iterator[Row]:
    lengths = draw_lengths(arguments.seed)
    say(f"{lengths.size} responses, {lengths.sum():,} tokens, the longest {lengths.max():,}")
    for part in arguments.recipes or _PARTS:
        if part == "dynamic":
            yield _dynamic(arguments)
        else:
            yield _update(lengths, arguments) if part == "update" else _rollout(part, arguments)


def draw_lengths(seed: int) -> Lengths:
    """Return the responses' lengths, [groups, group size]."""
    generator = np.random.default_rng(seed)
    medians = generator.lognormal(np.log(_MEDIAN), _SIGMA_BETWEEN_GROUPS, (_GROUPS, 1))
    lengths = medians * generator.lognormal(0, _SIGMA_IN_GROUP, (_GROUPS, _GROUP_SIZE))
    return np.minimum(lengths, _MAX_NEW_TOKENS).astype(np.int64)


def weight_bytes(model: Architecture, lengths: Lengths, expert: float, other: float) -> float:
    """Return the bytes of weights that the rollout reads, at these bytes for one weight.

    Each step reads every weight that it uses once, with even routing and all responses running.
    """
    running = (lengths > np.arange(lengths.max())[:, None, None]).sum((1, 2))
    touched = sum(model.mlp_sizes.touched_experts(batch) for batch in running.tolist())
    experts = model.layers * touched * 3 * model.hidden_size * model.expert_width
    others = sum(layer.bf16_elements(model.hidden_size) for layer in model.stack)
    return experts * expert + len(running) * (others + model.vocab_size * model.hidden_size) * other


def cache_bytes(model: Architecture, lengths: Lengths, kv_cache: str) -> float:
    """Return the bytes of cache that the rollout reads, with a group's prompt once in a step."""
    keys = int((lengths * (lengths - 1) // 2).sum() + _PROMPT_TOKENS * lengths.max(1).sum())
    return sum(mixer.decode_bytes(1, kv_cache, int(lengths.sum()), keys) for mixer in model.mixers)


class _AdmissionAfterEarlierSteps(Admission):
    """Has seen the lengths of earlier steps, and takes only the real limit for a truncation.

    Random weights sample no stop token, so each request's own limit gives it its length.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(shares_prefixes=True)
        for step in range(1, _EARLIER_STEPS + 1):
            for length in draw_lengths(seed + step).flatten().tolist():
                self.record(length, False)

    def record(self, length: int, is_truncated: bool) -> None:
        super().record(length, length == _MAX_NEW_TOKENS)


def sampling_share(kv_cache: str, arguments: Namespace) -> tuple[Policy, Config]:
    settings = (f"precision.kv_cache={kv_cache}", f"rollout.max_new_tokens={_MAX_NEW_TOKENS}")
    return measure.sampling_model(*_SHARE, *settings, *arguments.overrides)


def prepare(sampler: Sampler, lengths: Lengths, seed: int) -> list[Request]:
    """Put `sampler` in the state that earlier steps would leave, and return the step's requests."""
    vocab_size = sampler.policy.architecture.vocab_size
    prompts = np.random.default_rng(0).integers(vocab_size, size=(len(lengths), _PROMPT_TOKENS))
    _warm_up(sampler, requests := _requests(prompts, lengths))
    sampler.scheduler.admission = _AdmissionAfterEarlierSteps(seed)
    return requests


def _rollout(kv_cache: str, arguments: Namespace) -> Row:
    policy, config = sampling_share(kv_cache, arguments)
    model, lengths = policy.architecture, draw_lengths(arguments.seed)
    sampler = Sampler(policy, config.rollout, (), LONGEST)
    requests = prepare(sampler, lengths, arguments.seed)

    times, batches = [time.perf_counter()], []

    def record_step(_: float) -> None:
        times.append(time.perf_counter())
        batches.append(len(sampler.scheduler.admitted))

    rollouts = sampler.generate(requests, on_progress=record_step)
    seconds = time.perf_counter() - times[0]
    by_batch = np.histogram(batches, np.add(_BATCH_EDGES, [0, 1, 1, 1, 1]), weights=np.diff(times))

    bf16_weights = weight_bytes(model, lengths, BF16, BF16)
    bf16_cache, own_cache = (cache_bytes(model, lengths, name) for name in ("bf16", kv_cache))
    # The limits charge an FP8 cache nothing for scales, which another engine may keep per tensor.
    fp8_cache = bf16_cache * FP8 / BF16
    limits = {
        "floor": weight_bytes(model, lengths, NVFP4, BF16) + own_cache,
        "BF16 limit": bf16_weights + bf16_cache,
        **({"BF16 weights, FP8 cache": bf16_weights + fp8_cache} if kv_cache == "fp8" else {}),
        "FP8 limit": weight_bytes(model, lengths, FP8, FP8) + fp8_cache,
    }
    row: Row = {"work": f"rollout, {kv_cache} cache", "seconds": seconds}
    for name, size in limits.items():
        limit = size / arguments.bandwidth
        row[name] = f"{limit:.1f} s, {limit / seconds:.2f}×"
    for (low, high), spent in zip(pairwise(_BATCH_EDGES), by_batch[0], strict=True):
        row[f"s at {low + 1}-{high}"] = round(float(spent), 1)
    row["evictions"] = sampler.counts.evictions
    return row | {"mismatch": measure.scored_mismatch(policy, rollouts)}


def _dynamic(arguments: Namespace) -> Row:
    policy, config = sampling_share("fp8", arguments)
    sampler = Sampler(policy, config.rollout, (), LONGEST)
    # The first round has the lengths of the other rows, and no round those of an earlier step.
    seeds = [arguments.seed + 100 * round_ for round_ in range(1 + _RESAMPLE_ROUNDS)]
    lengths = np.concatenate([draw_lengths(seed) for seed in seeds])
    return compare_dynamic_sampling(sampler, lengths, _GROUPS, arguments.seed)


def compare_dynamic_sampling(sampler: Sampler, lengths: Lengths, wanted: int, seed: int) -> Row:
    """Time one rollout that finds `wanted` informative groups, and two whole ones of `wanted` each.

    lengths: [candidate groups, group size]. Every third group has equal rewards. In each of the
    others, a random number of the responses are right, at least one and not all.
    """
    count, size = lengths.shape
    generator = np.random.default_rng(seed)
    prompts = generator.integers(
        sampler.policy.architecture.vocab_size, size=(count, _PROMPT_TOKENS)
    )
    right = generator.integers(1, size, (count, 1)) * (np.arange(count)[:, None] % 3 != 2)
    rewards = generator.permuted(np.arange(size) < right, axis=1).flatten()
    groups = [range(first, first + size) for first in range(0, lengths.size, size)]
    requests = _requests(prompts, lengths)
    _warm_up(sampler, requests)

    sampler.scheduler.admission = _AdmissionAfterEarlierSteps(seed)
    rounds = []
    for first in (0, wanted * size):
        start = time.perf_counter()
        sampler.generate(requests[first : first + wanted * size])
        rounds.append(time.perf_counter() - start)

    # The expected share is what a previous step of this kind would have left.
    differs = partial(is_informative, part=None, on_error="lowest")
    selection = FirstInformative([Candidates(groups, wanted, differs, expected_share=2 / 3)])

    def grade(index: int, _: Rollout) -> None:
        selection.watch(range(index, index + 1), call := Future[list[Grade]]())
        call.set_result([Grade(float(rewards[index]))])

    sampler.scheduler.admission = _AdmissionAfterEarlierSteps(seed)
    start = time.perf_counter()
    rollouts = sampler.generate(requests, on_finish=grade, selection=selection)
    seconds = time.perf_counter() - start
    return {
        "work": "dynamic sampling",
        "seconds": seconds,
        "two whole rollouts": f"{rounds[0]:.1f} + {rounds[1]:.1f} s, {sum(rounds) / seconds:.2f}×",
        "groups needed": len(rollouts) // size,
        "tokens needed": sum(rollout.sampled_tokens for rollout in rollouts),
        "tokens discarded": sampler.counts.discarded_tokens,
        "evictions": sampler.counts.evictions,
        "mismatch": measure.scored_mismatch(sampler.policy, rollouts),
    }


def _requests(prompts: NDArray[np.int64], lengths: Lengths) -> list[Request]:
    limits = enumerate(lengths.flatten().tolist())
    return [Request(prompts[i // lengths.shape[1]].tolist(), i, limit) for i, limit in limits]


def _warm_up(sampler: Sampler, requests: list[Request]) -> None:
    """Decode briefly at every batch size that has a graph, to capture them as step 1 would."""
    short = [replace(request, max_new_tokens=8) for request in requests]
    sizes = {min(size << power, len(short)) for size in (1, 3) for power in range(9)}
    for size in sorted(sizes, reverse=True):
        sampler.generate(short[:size])


@contextmanager
def learning_share(
    lengths: Lengths, arguments: Namespace
) -> Iterator[tuple[Updates, list[Example]]]:
    """Yield a warm learner, as one rank of EP 8 on a free network, and random examples."""
    measure.release_memory()
    tokens = _example().learner.micro_batch_tokens
    config = learner_config(f"learner.micro_batch_tokens={tokens}", *arguments.overrides)
    updates = Updates(config, "ep8")
    examples = [
        example
        for group in lengths
        for example in updates.examples(group.tolist(), updates.random_ids(_PROMPT_TOKENS))
    ]
    with wrapped(updates.learner.recompute, "levels", _example_levels(config)):
        updates.seconds(examples[:6])
        yield updates, examples


def _update(lengths: Lengths, arguments: Namespace) -> Row:
    with learning_share(lengths, arguments) as (updates, examples):
        seconds = updates.seconds(examples)
    return {"work": "update", "seconds": seconds, "peak GiB": measure.peak_gib()}


def _example() -> Config:
    """Return the example without its drafter, which `drafter_cost` measures."""
    return load_config(
        _EXAMPLE, ["model.path=null", "rollout.drafter=ngram", *measure.QWEN3_30B_A3B]
    )


def _example_levels(share: Config) -> Callable[..., Levels]:
    """Have the share recompute what evenly spaced layers of the example do on an H100."""
    example = _example().model_copy(update={"learner": share.learner, "precision": share.precision})
    (stage,) = stages_of(find_model(example.model).architecture, example, RANKS, trainable=True)

    def levels(_: object, __: Stage, tokens: int, in_flight: int) -> Levels:
        whole = stage.recompute_levels(CARD_GIB["h100"] * GIB, tokens, in_flight)
        return tuple(whole[i * len(whole) // share.model.layers] for i in range(share.model.layers))

    return levels
