"""The drafter's forward and loss on a part of one of the learner's micro-batches.

As in EAGLE-3, the drafter trains on chains. A chain starts at an anchor token, from the policy's
hidden states. Each further guess reads the drafter's own output, and attends to the sequence up to
the anchor and to the earlier guesses of its own chain, just as it does in the sampler.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_fp4.model.drafter import DraftModel
from megatron_fp4_kernels.attention import Sequences
from megatron_fp4_kernels.gemm.linear import linear_forward, linear_input_gradient
from megatron_fp4_kernels.runtime.kernel_path import to_device

Integers = NDArray[np.int64]

# A guess counts only if those before it are right, so each weighs this much of the previous one.
_DEPTH_DECAY = 0.8
# cuDNN's attention would compile a kernel for each new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Text:
    """The packed tokens of a micro-batch, on the host. The arguments are a `MicroBatch`'s.

    anchors: the indices of the tokens at which the sampler could have started a chain.
    """

    def __init__(
        self, tokens: Tensor, positions: Tensor, rows: Tensor, sequences: Sequences
    ) -> None:
        assert sequences.lengths is not None
        self.tokens, self.positions = tokens.cpu().numpy(), positions.cpu().numpy()
        count = len(sequences.lengths)
        self.sequence = np.repeat(np.arange(count), sequences.lengths)
        self.prefix = np.array(sequences.prefixes or [-1] * count)[self.sequence]
        self._predicts_a_sample = np.zeros(len(self.tokens), bool)
        self._predicts_a_sample[rows.cpu().numpy()] = True
        anchors = np.flatnonzero(self._predicts_a_sample)
        self.anchors = anchors[self.has_target(anchors, 1)]

    def ahead(self, indices: Integers, distance: int) -> Integers:
        return np.minimum(indices + distance, len(self.tokens) - 1)

    def has_target(self, anchors: Integers, depth: int) -> NDArray[np.bool_]:
        """Return whether the policy sampled the token that guess number `depth` is for."""
        target = self.ahead(anchors, depth)
        is_inside = (target == anchors + depth) & (self.sequence[target] == self.sequence[anchors])
        return is_inside & self._predicts_a_sample[target]

    def context(self, anchors: Integers) -> Integers:
        """Return the indices of the tokens that any of the ascending `anchors` attends to."""
        wanted = np.union1d(self.sequence[anchors], self.prefix[anchors])
        return np.flatnonzero(np.isin(self.sequence[: anchors[-1] + 1], wanted))


class Targets(NamedTuple):
    """The policy's side of the loss.

    hidden: [tokens, H] BF16, its final hidden states.
    head: its LM head for the drafter's tokens, from `DraftModel.follow_policy`.
    """

    hidden: Tensor
    head: Tensor
    temperature: float


def unroll(
    model: DraftModel, text: Text, taps: list[Tensor], anchors: Integers, depth: int
) -> list[Tensor]:
    """Return the head's input, [anchors, H] BF16, for each of a chain's `depth` guesses.

    `taps` are [tokens, H] BF16 each. A chain reads the text's own tokens, since the sampler uses a
    guess only if the earlier ones were right.
    """
    device, context = taps[0].device, text.context(anchors)

    def upload(values: Integers) -> Tensor:
        return to_device(torch.from_numpy(values), device)

    def inputs(indices: Integers, guess: int) -> tuple[Tensor, Tensor]:
        positions = text.positions[text.ahead(indices, guess)]
        return upload(text.tokens[text.ahead(indices, guess + 1)]), upload(positions)

    keys, own = upload(context), upload(np.searchsorted(context, anchors))
    qkv, residual = model.before_attention(
        model.project([tap[keys] for tap in taps]), *inputs(context, 0)
    )
    sequence = upload(text.sequence[context])
    is_earlier = (sequence == sequence[own, None]) & (keys <= keys[own, None])
    visible = is_earlier | (sequence == upload(text.prefix[anchors])[:, None])
    keys_and_values, qkv, residual = qkv[:, :, -2:], qkv[own], residual[own]
    same_chain = torch.eye(len(anchors), dtype=torch.bool, device=device)
    outputs = []
    for guess in range(depth):
        heads = _attend(qkv[:, :, :-2], keys_and_values, visible, model.shape.attention.scale)
        hidden, normed = model.after_attention(heads, residual)
        outputs.append(normed)
        if guess + 1 < depth:
            qkv, residual = model.before_attention(hidden, *inputs(anchors, guess + 1))
            keys_and_values = torch.cat((keys_and_values, qkv[:, :, -2:]))
            visible = torch.cat((visible, same_chain), 1)
    return outputs


def backward(
    model: DraftModel,
    text: Text,
    taps: list[Tensor],
    targets: Targets,
    anchors: Integers,
    depth: int,
) -> Tensor:
    """Add the gradient of the loss, summed over `anchors`, to the weights' `main_grad`.

    Returns the first guesses' summed total variation from the policy, on the drafter's tokens.
    """
    outputs = unroll(model, text, taps, anchors, depth)
    device, size = targets.hidden.device, len(model.token_ids)
    gradients, distances = [], []
    with torch.no_grad():
        for guess, normed in enumerate(outputs):
            rows = to_device(torch.from_numpy(text.ahead(anchors, guess + 1)), device)
            theirs = linear_forward(targets.hidden[rows], targets.head, torch.float32)
            gradient, distance = logit_gradient(
                (model.logits(normed)[:, :size] / targets.temperature).softmax(1),
                (theirs[:, :size] / targets.temperature).softmax(1),
            )
            gradient = linear_input_gradient(gradient, model.head[:size], torch.float32)
            counts = to_device(torch.from_numpy(text.has_target(anchors, guess + 1)), device)
            gradients.append((gradient * counts[:, None] * _DEPTH_DECAY**guess).to(normed.dtype))
            distances.append(distance.sum())
    torch.autograd.backward(outputs, gradients)
    return distances[0]


def logit_gradient(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss's gradient by the drafter's logits, and each row's total variation.

    `ours` and `theirs` are the drafter's and the policy's probabilities, [rows, tokens] FP32.

    The total variation is what bounds the acceptance, but it has almost no gradient while the
    drafter is far from the policy. So a row's loss is the cross-entropy, weighted by the square of
    that distance, plus the total variation with the remaining weight.
    """
    difference = ours - theirs
    distance = difference.abs().sum(1, keepdim=True) / 2
    excess = ours * (difference > 0)
    by_variation = excess.addcmul_(ours, excess.sum(1, keepdim=True), value=-1)
    return by_variation.lerp_(difference, distance.square()), distance[:, 0]


def _attend(queries: Tensor, keys_and_values: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Return attention's output, in the shape of `queries`: [rows, KV heads, q_heads_per_kv, D].

    keys_and_values: [keys, KV heads, 2, D] BF16.
    visible: [rows, keys] bool.
    """
    dtype = queries.dtype if queries.is_cuda else torch.float32  # Few CPUs multiply BF16 quickly.
    k, v = (x.repeat_interleave(queries.shape[2], 1) for x in keys_and_values.unbind(2))
    q, k, v = (x.to(dtype).transpose(0, 1)[None] for x in (queries.flatten(1, 2), k, v))
    with sdpa_kernel(_BACKENDS):
        heads = F.scaled_dot_product_attention(q, k, v, visible, scale=scale)
    return heads[0].transpose(0, 1).reshape(queries.shape).to(queries.dtype)
