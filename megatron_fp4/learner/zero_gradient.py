"""Leave out of an update the sequences that add nothing to its gradient."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_fp4.config.schema import Config
from megatron_fp4.learner.loss import Example, Loss
from megatron_fp4.rollouts.record import Rollout


def without_idle(
    examples: Sequence[Example], loss: Loss, config: Config
) -> tuple[list[Rollout], Loss]:
    """The rollouts of `examples` that are worth a forward, and their part of `loss`.

    `loss` was made for all `examples`, so its denominators stay. Idle examples still fill up one
    micro-batch, which costs little and leaves the guard tokens to compare in every step.
    """
    is_kept = [
        not example.masked and (example.advantage != 0 or config.algorithm.kl_coef > 0)
        for example in examples
    ]
    lengths = [example.rollout.input_length for example in examples]
    tokens = sum(length for length, keep in zip(lengths, is_kept, strict=True) if keep)
    for index, length in enumerate(lengths):
        has_room = tokens == 0 or tokens + length <= config.learner.micro_batch_tokens
        if has_room and not is_kept[index]:
            is_kept[index] = True
            tokens += length
    kept = [index for index, keep in enumerate(is_kept) if keep]
    inputs = {name: [values[index] for index in kept] for name, values in loss.inputs.items()}
    return [examples[index].rollout for index in kept], replace(loss, inputs=inputs)
