"""What the learned drafter costs on the `dapo` share, with the FP8 cache.

No drafter can guess a model with random weights. So the real drafter's kernels run, and a stand-in
that is right 70% of the time takes the place of the n-grams, which the sampler then prefers.

The share has a quarter of the layers but a whole drafter. So "at 48 layers" counts a quarter of the
seconds that the drafter adds, and the cost model and the KV cache's size are told the same.
`--recipes` picks `rollout` or `update`.
"""

import time
from argparse import Namespace
from collections.abc import Iterator
from unittest import mock

from megatron_fp4.config.sampling import RolloutConfig
from megatron_fp4.errors import MismatchError
from megatron_fp4.families.drafter import DrafterShape
from megatron_fp4.learner.drafter import DrafterTrainer
from megatron_fp4.learner.loss import Example
from megatron_fp4.model.drafter import DraftModel
from megatron_fp4.model.policy import Policy
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.drafters import Drafter
from tools.benchmarks import dapo, measure
from tools.benchmarks.measure import Row
from tools.benchmarks.stand_in_drafter import StandInDrafter
from tools.benchmarks.updates import Updates

_LAYERS, _ACCURACY = 48, 0.7


def run(arguments: Namespace) -> Iterator[Row]:
    lengths, parts = dapo.draw_lengths(arguments.seed), arguments.recipes or ("rollout", "update")
    if "rollout" in parts:
        policy, config = dapo.sampling_share("fp8", arguments)
        yield from compare_rollouts(policy, config.rollout, lengths, arguments.seed)
        del policy
    if "update" in parts:
        with dapo.learning_share(lengths, arguments) as share:
            yield compare_updates(*share)


def compare_rollouts(
    policy: Policy, config: RolloutConfig, lengths: dapo.Lengths, seed: int
) -> Iterator[Row]:
    layers = policy.architecture.layers
    share, useless = layers / _LAYERS, _new_drafter(policy)
    # Small logits would leave the choice to the shared noise, and so often be right.
    useless.head.mul_(1e3)

    def sample(
        drafts: int, stand_in: Drafter | None = None, model: DraftModel | None = None
    ) -> tuple[list[Rollout], float, float]:
        measure.release_memory()
        settings = config.model_copy(update={"draft_tokens": drafts})
        if model and config.kv_cache_gb:
            settings = settings.model_copy(
                update={"kv_cache_gb": config.kv_cache_gb * (layers + 1) / (layers + share)}
            )
        sampler = Sampler(policy, settings, (), dapo.LONGEST, stand_in, draft_model=model)
        requests = dapo.prepare(sampler, lengths, seed)
        for count in range(1, drafts + 1):  # Each number of drafts has graphs of its own.
            with mock.patch.object(sampler.budget, "choose", return_value=count):
                dapo.prepare(sampler, lengths, seed)
        sampler.budget.drafter_share *= share
        start = time.perf_counter()
        rollouts = sampler.generate(requests)
        seconds, counts = time.perf_counter() - start, sampler.counts
        return rollouts, seconds, counts.decoded_tokens / counts.decode_steps

    expected, plain, _ = sample(0)
    mismatch = measure.scored_mismatch(policy, expected)
    yield {"work": "rollout, no drafts", "seconds": plain, "mismatch": mismatch}

    def row(name: str, stand_in: Drafter | None, without: float | None = None) -> Row:
        """With the seconds that the rollout takes `without` it, the learned drafter runs too."""
        model = None if without is None else useless
        rollouts, seconds, tokens = sample(config.draft_tokens, stand_in, model)
        if rollouts != expected:
            raise MismatchError("Drafts changed a token or a log-prob, so the timing is invalid.")
        scaled = seconds if without is None else without + (seconds - without) * share
        return {
            "work": f"rollout, {name}",
            "seconds": seconds,
            "at 48 layers": scaled,
            "against no drafter": plain / scaled,
            "tokens a step": tokens,
        }

    stand_in = StandInDrafter(expected, _ACCURACY, config.draft_tokens)
    yield (free := row("a free stand-in", stand_in))
    yield row("the stand-in and the drafter", stand_in, float(free["seconds"]))
    yield row("an untrained drafter", None, plain)


def compare_updates(updates: Updates, examples: list[Example]) -> Row:
    """Time the update with and without the drafter's. The ratio is of times, so lower is better."""
    policy, config = updates.policy, updates.config
    trainer = DrafterTrainer(_new_drafter(policy), config.rollout)

    def with_drafter(count: int) -> None:
        with trainer.recording([example.rollout for example in examples[:count]]):
            updates.backward(examples[:count])
        trainer.learn()
        updates.learner.step(config.optim.lr)

    with_drafter(6)
    plain, seconds = updates.seconds(examples), measure.seconds(lambda: with_drafter(len(examples)))
    scaled = plain + (seconds - plain) * policy.architecture.layers / _LAYERS
    return {
        "work": "update",
        "seconds": seconds,
        "at 48 layers": scaled,
        "time against no drafter": scaled / plain,
        "peak GiB": measure.peak_gib(),
    }


def _new_drafter(policy: Policy) -> DraftModel:
    model = DraftModel(DrafterShape.new(policy.architecture), policy)
    model.initialize()
    return model
