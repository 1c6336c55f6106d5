"""Pack a micro-batch's sequences into the tensors of one forward."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from megatron_fp4.learner.batching import group_by_prefix, shareable_tokens
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Rollout, TokenIds
from megatron_fp4_kernels.attention import Sequences
from megatron_fp4_kernels.runtime.kernel_path import to_device

# A replica with no sequences runs this one, since its experts must still serve the other ranks.
_FILLER = Rollout(prompt_ids=[0], response_ids=[0])

# inputs[name][rollout] is one number for the rollout, or one for each of its response tokens.
LossInputs = Mapping[str, Sequence[ArrayLike]]


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of one forward and of its loss.

    members: the indices of its rollouts, in packed order. A filler micro-batch has none.
    lengths: the number of sampled tokens in each member.
    tokens, positions: [tokens] int64, the packed input ids and their positions.
    copies: [tokens] int64, how many rollouts each token belongs to: 0 for padding, and several for
        a shared prefix.
    rows: [sampled tokens] int64, the index in `tokens` whose output predicts each sampled token.
    targets: [sampled tokens] int64, the ids of the sampled tokens.
    loss_inputs: [sampled tokens] FP32 each.
    """

    members: list[int]
    lengths: list[int]
    tokens: Tensor
    positions: Tensor
    copies: Tensor
    sequences: Sequences
    rows: Tensor
    targets: Tensor
    loss_inputs: dict[str, Tensor]


class _Sequence(NamedTuple):
    """One sequence of a packed micro-batch.

    position: the position of its first token.
    prefix: the index of the shared prefix that it continues, or -1.
    targets: how many of its last tokens predict a response token.
    copies: how many rollouts its tokens belong to.
    """

    ids: TokenIds
    position: int = 0
    prefix: int = -1
    targets: int = 0
    copies: int = 1


def pack(
    rollouts: Sequence[Rollout],
    members: list[int],
    multiple: int,
    inputs: LossInputs | None = None,
    shares_prefixes: bool = True,
) -> MicroBatch:
    """Concatenate the rollouts at the indices `members` into one micro-batch.

    A dummy sequence pads the token count to a multiple of `multiple`. With `shares_prefixes`,
    members with the same prompt attend to a single copy of it.
    """
    groups = group_by_prefix(rollouts, members, shares_prefixes)
    members = list(chain.from_iterable(groups))
    chosen = [rollouts[index] for index in members] or [_FILLER]
    sequences: list[_Sequence] = []
    for group in [[rollouts[index] for index in group] for group in groups] or [chosen]:
        shared, prefix = 0, -1
        if len(group) > 1:
            shared, prefix = shareable_tokens(group[0]), len(sequences)
            sequences.append(_Sequence(group[0].prompt_ids[:shared], copies=len(group)))
        sequences += [
            _Sequence(r.input_ids[shared:], shared, prefix, len(r.response_ids)) for r in group
        ]
    if padding := -sum(len(seq.ids) for seq in sequences) % multiple:
        sequences.append(_Sequence(np.zeros(padding, np.int32), copies=0))
    lengths = [len(seq.ids) for seq in sequences]
    positions = [seq.position + np.arange(len(seq.ids)) for seq in sequences]
    copies = np.repeat([seq.copies if members else 0 for seq in sequences], lengths)

    def at_sampled_tokens(values: Iterable[ArrayLike], dtype: type[np.generic]) -> Tensor:
        masks = (rollout.response_mask for rollout in chosen)
        return _device_tensor(
            [np.broadcast_to(v, m.shape)[m] for v, m in zip(values, masks, strict=True)], dtype
        )

    ends = zip(sequences, accumulate(lengths), strict=True)
    rows = (np.arange(end - seq.targets, end) for seq, end in ends if seq.targets)
    return MicroBatch(
        members,
        lengths=[rollouts[index].sampled_tokens for index in members],
        tokens=_device_tensor([seq.ids for seq in sequences], np.int64),
        positions=_device_tensor(positions, np.int64),
        copies=_device_tensor([copies], np.int64),
        sequences=Sequences.whole(lengths, world.device(), [seq.prefix for seq in sequences]),
        rows=at_sampled_tokens(rows, np.int64),
        targets=at_sampled_tokens((rollout.response_ids for rollout in chosen), np.int64),
        loss_inputs={
            name: at_sampled_tokens((values[index] for index in members), np.float32)
            for name, values in (inputs or {}).items()
            if members
        },
    )


def _device_tensor(parts: Sequence[NDArray[Any]], dtype: type[np.generic]) -> Tensor:
    """Concatenate host arrays into one tensor on the device."""
    return to_device(torch.from_numpy(np.concatenate(parts, dtype=dtype)), world.device())
