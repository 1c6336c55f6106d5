"""Skip the backward of the sequences that add nothing to an update's gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron_fp4.config.schema import Config
from megatron_fp4.learner.loss import Example, Loss
from megatron_fp4.rollouts.record import Rollout


class Minibatch(NamedTuple):
    """The rollouts of one optimizer update, and the loss to minimise on them.

    forward_only: further rollouts, which add no gradient but count in the step's metrics.
    """

    rollouts: list[Rollout]
    loss: Loss
    forward_only: Sequence[Rollout] = ()


def drop_zero_gradient(examples: Sequence[Example], loss: Loss, config: Config) -> Minibatch:
    """Restrict `loss` to the rollouts that need a backward.

    An example has no gradient if it is masked, or if its advantage is zero and the loss skips
    those. `loss` was built from all `examples`, so dropping some does not change its
    normalisation. Such examples are still kept until the update fills one micro-batch, so that a
    small update takes a single pass, and no update is empty.
    """
    is_kept = [
        not example.masked and (example.advantage != 0 or not loss.skips_zero_advantage)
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
    return Minibatch(
        [examples[index].rollout for index in kept],
        replace(loss, inputs=inputs),
        [example.rollout for example, keep in zip(examples, is_kept, strict=True) if not keep],
    )
