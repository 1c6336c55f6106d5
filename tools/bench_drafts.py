"""Measure the tokens that a decode step yields with drafts, on a config's first batch.

    python tools/bench_drafts.py CONFIG [key=value ...] [--rounds N]

The sampler decides when to draft from counts and never from timing, so a CPU measures the same
figure as a GPU, only more slowly.

`--rounds` samples the batch in parts. With `rollout.drafter`, the drafter learns from each part
after it has been measured on it. The policy does not change.
"""

import argparse
from itertools import batched
from pathlib import Path

from megatron_fp4 import load_config
from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4_kernels.runtime.sizes import cdiv


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    config = load_config(arguments.config, arguments.overrides)
    if config.rollout.has_episodes and arguments.rounds > 1:
        parser.error("episodes are sampled in one round")
    import_megatron()
    from megatron_fp4.diagnostics.align.aligner import first_step
    from megatron_fp4.learner.drafter import DrafterTrainer
    from megatron_fp4.learner.forward import score
    from megatron_fp4.sampler import Sampler
    from megatron_fp4.weights.load import load_policy
    from megatron_fp4.weights.source import find_model

    source, settings = find_model(config.model), config.rollout
    policy = load_policy(source, config, trainable=False)
    trainer = DrafterTrainer.open(policy, settings, source) if config.trains_drafter else None
    sampler = Sampler(
        policy, settings, source.eos_ids, draft_model=trainer.model if trainer else None
    )
    size, learned = cdiv(settings.prompts_per_step, arguments.rounds) * settings.group_size, 0.0
    with first_step(config, source) as (requests, play):
        for part in batched(requests, size):
            rollouts = sampler.generate(part, episodes=play() if play else None)
            counts = sampler.counts
            tokens, steps = counts.decoded_tokens, counts.decode_steps
            print(
                f"{len(rollouts)} responses: {tokens} tokens in {steps} steps, "
                f"{tokens / steps:.2f} a step"
            )
            if trainer is None:
                continue
            print(
                f"  After {learned:,.0f} tokens its first guess is right in "
                f"{counts.learned_hits / steps:.3f} of the steps, "
                f"and the n-grams' in {counts.ngram_hits / steps:.3f}."
            )
            if part[-1] is not requests[-1]:
                with trainer.recording(rollouts):
                    score(policy, rollouts, settings.temperature, config.learner.micro_batch_tokens)
                learned += trainer.learn()["drafter/tokens"]


if __name__ == "__main__":
    main()
