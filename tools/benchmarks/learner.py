"""A complete update, optimizer and requantisation included, against tuned PyTorch in BF16.

The default shape is a quarter of one EP8 rank's work on Qwen3-30B-A3B.
"""

import math
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from torch import Tensor

from megatron_fp4 import Config, load_config
from megatron_fp4.layers.architecture import Architecture
from megatron_fp4.layers.operators import ExpertGemm
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.loss import Example, policy_loss
from megatron_fp4.models.load import load_policy
from megatron_fp4.models.source import find_model
from megatron_fp4.parallel import world
from megatron_fp4.rollout import Request, Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4_kernels.grouped_gemm import Rows, Weights
from megatron_fp4_kernels.grouping import Groups
from tools.benchmarks import measure, stock_megatron, yardstick
from tools.benchmarks.measure import QWEN3_30B_A3B, RECIPES, Row

SEQUENCE = 4096
SHARE = ("model.layers=12", "model.experts=16", "model.vocab_size=38016")
# A clipped token has a zero gradient, and a GPU multiplies zeros faster than real data.
NO_CLIPPING = ("algorithm.clip_low=1", "algorithm.clip_high=1e9")
_UPDATES = 5


def run(arguments: Namespace) -> Iterator[Row]:
    """Each recipe's rate is also given against the first one's."""
    recipes = arguments.recipes or (("pytorch", *RECIPES) if world.size() == 1 else RECIPES)
    for name in stock_megatron.BASELINES.keys() & recipes:
        stock_megatron.require_transformer_engine(name)
    overrides, first = [*QWEN3_30B_A3B, *SHARE, *NO_CLIPPING, *arguments.overrides], None
    config = load_config(None, overrides)
    shape, tokens = find_model(config.model).architecture, arguments.tokens
    for name in recipes:
        measure.release_memory()
        if name == "pytorch":
            rows = [_time_baseline(name, yardstick.updater(shape, SEQUENCE), tokens)]
        elif options := stock_megatron.BASELINES.get(name):
            rows = [
                _time_baseline(
                    name, stock_megatron.updater(shape, config, SEQUENCE, options), tokens
                )
            ]
        else:
            rows = _time_product(
                load_config(None, [*overrides, f"precision.recipe={name}"]), arguments
            )
        first = first or float(rows[0]["tokens/s"])
        rows[0][f"against {recipes[0]}"] = float(rows[0]["tokens/s"]) / first
        yield from rows


def _time_baseline(name: str, update: Callable[[int], None], tokens: int) -> Row:
    times = [measure.seconds(partial(update, tokens)) for _ in range(_UPDATES + 1)][1:]
    rate = tokens / statistics.median(times)
    return {"recipe": name, "lengths": "fixed", "tokens/s": rate, "peak GiB": measure.peak_gib()}


def _time_product(config: Config, arguments: Namespace) -> list[Row]:
    policy = load_policy(find_model(config.model), config, trainable=True)
    learner, shape, tokens = Learner(policy, config), policy.architecture, arguments.tokens
    generator = np.random.default_rng(0)

    def update(examples: list[Example]) -> None:
        loss = policy_loss(examples, config.algorithm, SEQUENCE)
        learner.backward([example.rollout for example in examples], 1.0, loss)
        learner.step(config.optim.lr)

    def time_update(lengths: list[int]) -> float:
        guess = -math.log(shape.vocab_size)
        responses = [generator.integers(shape.vocab_size, size=n).tolist() for n in lengths]
        rollouts = [Rollout([0], ids, [guess] * len(ids)) for ids in responses]
        return measure.seconds(partial(update, [Example(r, generator.normal()) for r in rollouts]))

    fixed = [SEQUENCE] * (tokens // SEQUENCE)
    seconds = statistics.median([time_update(fixed) for _ in range(_UPDATES + 1)][1:])
    peak = measure.peak_gib()
    if arguments.profile:
        with measure.profiled("One update"):
            time_update(fixed)
    batches = [_ragged_lengths(generator, tokens) for _ in range(_UPDATES)]
    ragged_seconds = statistics.fmean(time_update(lengths) for lengths in batches)
    ragged_peak = measure.peak_gib()
    more_work = statistics.fmean(_flops(shape, batch) for batch in batches) / _flops(shape, fixed)

    mismatch, touched = _check(learner, config)
    common: Row = {
        "recipe": config.precision.recipe,
        "mismatch": mismatch,
        "experts touched": touched,
    }
    ragged: Row = {"tokens/s": tokens / ragged_seconds, "peak GiB": ragged_peak}
    ragged["against fixed, by FLOPs"] = seconds * more_work / ragged_seconds
    return [
        {**common, "lengths": "fixed", "tokens/s": tokens / seconds, "peak GiB": peak},
        {**common, "lengths": "ragged", **ragged},
    ]


def _check(learner: Learner, config: Config) -> tuple[float, int]:
    """The updated model's mismatch, and the fewest experts that a layer used for it."""
    policy, generator = learner.policy, np.random.default_rng(1)
    prompts = generator.integers(policy.architecture.vocab_size, size=(4, 2000)).tolist()
    settings = config.rollout.model_copy(update={"max_new_tokens": 32})
    rollouts = Sampler(policy, settings, ()).generate([Request(p, 0) for p in prompts])
    touched: list[int] = []
    for ops in policy.operators.values():
        ops.down = partial(_count_experts, touched, ops.down)
    loss = policy_loss([Example(rollout, 1.0) for rollout in rollouts], config.algorithm, 32)
    learned = learner.backward(rollouts, 1.0, loss).logprobs
    return measure.checked_mismatch(policy, rollouts, learned), min(touched)


def _count_experts(
    touched: list[int], gemm: ExpertGemm, x: Rows, w: Weights, groups: Groups
) -> Tensor:
    touched.append(len(groups.spans()))
    return gemm(x, w, groups)


def _ragged_lengths(generator: np.random.Generator, tokens: int) -> list[int]:
    while True:
        lengths = generator.integers(200, 8001, size=tokens // 200)
        lengths = lengths[lengths.cumsum() < tokens]
        if (rest := tokens - int(lengths.sum())) >= 200:
            return [*lengths.tolist(), rest]


def _flops(shape: Architecture, lengths: list[int]) -> float:
    """Of a forward. The backward is twice that, for attention as for the rest."""
    width = shape.heads * shape.head_dim
    layer = shape.qkv_rows + width + shape.experts + 3 * shape.top_k * shape.expert_width
    dense = 2 * shape.hidden_size * (shape.layers * layer + shape.vocab_size)
    return sum(dense * n + 2 * shape.layers * width * n * n for n in lengths)
