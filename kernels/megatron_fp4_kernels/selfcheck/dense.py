"""Self-check cases of the dense GEMM, the row-wise operators, routing, sampling and decoding."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..decoding.steps import DecodeState, finish_step, start_step
from ..formats.quantize import dequantize, quantize
from ..gemm.linear import LinearBackward, linear
from ..moe.combine import Uncombined, combine
from ..moe.grouping import group_by_expert
from ..moe.routing import SigmoidRouting, route, route_and_group
from ..rowwise.add_norm import Normed, add_and_norm
from ..rowwise.bias import add_bias
from ..rowwise.residual import add_residual
from ..rowwise.rms_norm import rms_norm
from ..rowwise.shared_gate import add_gated
from ..runtime.sizes import cdiv
from ..vocabulary.logprobs import CHUNK, empty_logit_gradient, logit_gradient, token_logprobs
from ..vocabulary.ngrams import CONTEXT, add_ngrams, guess_tokens
from ..vocabulary.sampling import sample
from .cases import Backward, Case, Forward, Inputs, OperatorShape, gradients

_SCALE = 0.7
_VOCABULARY = CHUNK + 9


def dense_cases(shape: OperatorShape, inputs: Inputs) -> Iterator[Case]:
    rows, randn = inputs.rows, inputs.randn
    x = randn(rows, shape.hidden)
    gain = randn(shape.hidden)
    weight = randn(4 * rows, shape.hidden)
    # At a small batch, a matrix as wide as the LM head has GEMM tiles of its own.
    head = weight.repeat(2, 1)
    logits = randn(rows, 2 * CHUNK).float()
    grad = randn(rows, 2).float()
    index = torch.arange(rows, device=inputs.device)
    targets = index % CHUNK
    lse = (logits[:, :_VOCABULARY] * _SCALE).logsumexp(1)
    # Biases so far apart that no rounding changes a choice.
    sigmoid = SigmoidRouting(2.0 * torch.arange(2 * CHUNK, device=inputs.device), 4, 2, 2.5)

    def norm(x: Tensor, gain: Tensor) -> Tensor:
        return rms_norm(x, gain, 1e-6)[0]

    def routing(logits: Tensor) -> Tensor:
        return route(logits, 2, True)[0]

    def logprobs(count: int) -> Tensor:
        return token_logprobs(logits[:count], targets[:count], _SCALE, _VOCABULARY)

    def logprobs_backward() -> list[Tensor]:
        out = empty_logit_gradient(len(logits), logits.shape[1], logits.device)
        return [logit_gradient(logits, targets, lse, out, _SCALE, _VOCABULARY)]

    def fp8_backward() -> Sequence[Tensor]:
        operator = partial(linear, backward=LinearBackward(fp8=True))
        # The gradient must be independent of `x`. Hopper truncates an FP8 sum of one sign by 1%.
        return gradients(operator, weight[-rows:, :16], x, weight[:16])

    def sampling(count: int) -> Tensor:
        return sample(logits[:count], index[:count], index[:count], _SCALE, _VOCABULARY)

    yield Forward("linear", lambda n: linear(x[:n], weight, torch.float32), rows)
    yield Forward("LM head", lambda n: linear(x[:n], head, torch.float32), cdiv(rows, 8))
    yield Backward("linear's FP8 backward", fp8_backward)
    yield Forward("RMSNorm", lambda n: norm(x[:n], gain), rows)
    yield Backward("RMSNorm's backward", lambda: gradients(norm, weight[:rows], x, gain))
    yield Forward("residual", lambda n: add_residual(x[:n], weight[:n], 0.22), rows)
    yield Forward("bias", lambda n: add_bias(x[:n], gain), rows)
    yield Forward(
        "shared gate", lambda n: add_gated(weight[:n], x[:n], x[:n], gain[None] / 64), rows
    )
    yield Forward("sigmoid routing", lambda n: route(logits[:n], 2, True, None, sigmoid)[0], rows)
    yield Forward("routing", lambda n: routing(logits[:n]), rows)
    yield Backward("routing's backward", lambda: gradients(routing, grad, logits))
    yield Forward("routing fused with the sort", lambda n: _routes(logits, n), min(rows, 5))
    yield from _add_and_norm_cases(x, weight[:rows], gain, grad)
    yield Forward("log-probs", logprobs, rows)
    yield Backward("log-probs' backward", logprobs_backward)
    yield Forward("sampling", sampling, rows)
    yield _ngram_case(inputs)
    yield Forward("decode step", lambda n: _decode_step(index[:n]), rows)


def _routes(logits: Tensor, count: int) -> Tensor:
    """Return each token's weights and ids. Its ids are negated if a separate sort disagrees."""
    weights, ids, grouping = route_and_group(logits[:count], 2, True)
    expected = group_by_expert(ids, logits.shape[1])
    agrees = (grouping.positions == expected.positions) & (grouping.tokens == expected.tokens).all()
    return torch.cat((weights, torch.where(agrees, ids, -ids) / logits.shape[1]), 1)


def _add_and_norm_cases(x: Tensor, branch: Tensor, gain: Tensor, weights: Tensor) -> Iterator[Case]:
    """The full batch runs the separate operators, as the learner does, and a part the fused one."""
    index = torch.arange(len(x), dtype=torch.int32, device=x.device)
    positions = torch.stack((index, index // 2), 1)

    def after_attention(count: int) -> Tensor:
        if count < len(x):
            out = add_and_norm(x[:count], branch[:count], 0.22, gain, 1e-6, quantized=True)
        else:
            normed, total = rms_norm(add_residual(x, branch, 0.22), gain, 1e-6)
            out = Normed(normed, total, quantize(normed))
        assert out.quantized is not None
        return torch.cat((out.normed, out.residual, dequantize(out.quantized)), 1)

    def after_experts(count: int) -> Tensor:
        outputs = Uncombined(branch, positions[:count], weights[:count])
        if count < len(x):
            return torch.cat(add_and_norm(x[:count], outputs, 0.22, gain, 1e-6)[:2], 1)
        return torch.cat(rms_norm(add_residual(x, combine(*outputs), 0.22), gain, 1e-6), 1)

    yield Forward("residual, RMSNorm and quantiser fused", after_attention, len(x))
    yield Forward("combine, residual and RMSNorm fused", after_experts, len(x))


def _decode_step(row: Tensor) -> Tensor:
    """Start and finish a step with two drafts, for rows whose budgets and drafts differ."""
    recent = (row[:, None] + torch.arange(CONTEXT, device=row.device)) % 7
    state = DecodeState(
        seeds=row % 2,
        positions=row % 5,
        budgets=row % 4,
        written=torch.zeros_like(row),
        recent=recent.clone(),
        page_table=recent.int(),
        tokens=torch.zeros_like(recent),
        logprobs=torch.zeros_like(recent, dtype=torch.float32),
        draft_counts=row.new_zeros(len(row), 3),
    )
    drafts, sampled = recent[:, :2] % 5, recent[:, :3].contiguous()
    started = start_step(state, drafts, 3, page_size=4, padding_page=9, max_positions=6)
    is_stop, discard = torch.arange(7, device=row.device) == 3, row.new_zeros(1, dtype=torch.int32)
    finish_step(state, drafts, sampled, sampled.float(), is_stop, discard)
    parts = (*started, state.written, state.budgets, state.recent, state.draft_counts)
    return torch.cat([part.view(len(row), -1).float() for part in parts], 1)


def _ngram_case(inputs: Inputs) -> Forward:
    """Each row drafts the rest of a text that the table has seen, and one token past its end."""
    rows, known = inputs.rows, 2
    keys = np.arange(rows)
    texts = np.random.default_rng(0).integers(_VOCABULARY, size=(rows, CONTEXT + known))
    table = torch.zeros(1 << 16, dtype=torch.int64, device=inputs.device)
    add_ngrams(table, keys, texts, np.full(rows, known), stamp=1)
    device_keys = torch.tensor(keys, device=inputs.device)
    recent = torch.tensor(texts[:, :CONTEXT].tolist(), device=inputs.device)
    return Forward(
        "n-gram drafts", lambda n: guess_tokens(table, device_keys[:n], recent[:n], known + 1), rows
    )
