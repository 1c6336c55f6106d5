"""How much of the KL from BF16 a distilled model has won back, on held-out replies.

    python tools/learning_kl.py examples/smollm2-distill.yaml smollm2-nvfp4 --data test.jsonl

It measures KL(reference ‖ model) at the reply tokens of the data's first rows, read as `sft` reads
them: for the config's own model, and then for the distilled one.
"""

import argparse
import sys
from collections.abc import Sequence

from learning_intervals import describe_kl

from megatron_fp4 import Config, UserError, load_config
from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.data import PromptSet
from megatron_fp4.data.demonstrations import DemonstrationBuilder
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.weights.reference import find_reference
from megatron_fp4.weights.source import ModelSource, find_model


def held_out_replies(config: Config, model: ModelSource, data: str, tokens: int) -> list[Rollout]:
    """Return the sequences of the first rows of `data` that have `tokens` reply tokens in all."""
    rows = PromptSet([data], config.data, model.tokenizer, need_answers=False)
    build = DemonstrationBuilder(rows, model.eos_ids, model.architecture.max_positions)
    rollouts: list[Rollout] = []
    for prompt in rows:
        rollouts += [
            Rollout(sequence.prompt_ids, sequence.response_ids, response_mask=sequence.loss_mask)
            for sequence in build(prompt)
        ]
        if sum(rollout.sampled_tokens for rollout in rollouts) >= tokens:
            break
    return rollouts


def forward_kl(
    model: ModelSource, teacher: ModelSource, config: Config, rollouts: Sequence[Rollout]
) -> list[float]:
    """Return each rollout's KL(teacher ‖ model), summed over its reply tokens."""
    from megatron_fp4.learner.forward import summed_kl
    from megatron_fp4.learner.reference import Reference
    from megatron_fp4.weights.load import load_policy, load_reference

    policy = load_policy(model, config, trainable=False)
    reference = Reference(load_reference(teacher, config, policy), policy)
    return summed_kl(policy, reference, rollouts, 0.0, config.learner.micro_batch_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", help="the config of the `distill` run")
    parser.add_argument("distilled", help="its run.dir, or an export of it")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", required=True, help="held-out rows with replies")
    parser.add_argument("--tokens", type=int, default=10_000, help="at least this many are read")
    options = parser.parse_intermixed_args()
    config = load_config(options.config, options.overrides)
    import_megatron()
    from megatron_fp4.parallel import world

    original = find_model(config.model)
    distilled = find_model(load_config(None, [f"model.path={options.distilled}"]).model)
    teacher = find_reference(config, original) or original
    rollouts = held_out_replies(config, original, options.data, options.tokens)
    before, after = (forward_kl(m, teacher, config, rollouts) for m in (original, distilled))
    world.leave()
    print(describe_kl(before, after, [rollout.sampled_tokens for rollout in rollouts]))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
