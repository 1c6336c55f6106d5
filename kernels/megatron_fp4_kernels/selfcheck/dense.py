"""The cases of the dense GEMM, and of the operators that work on one row at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..decoding.steps import DecodeState, finish_step, start_step
from ..gemm.linear import linear
from ..moe.routing import SigmoidRouting, route
from ..rowwise.bias import add_bias
from ..rowwise.residual import add_residual
from ..rowwise.rms_norm import rms_norm
from ..rowwise.shared_gate import add_gated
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

    def sampling(count: int) -> Tensor:
        return sample(logits[:count], index[:count], index[:count], _SCALE, _VOCABULARY)

    yield Forward("linear", lambda n: linear(x[:n], weight, torch.float32), rows)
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
    yield Forward("log-probs", logprobs, rows)
    yield Backward("log-probs' backward", logprobs_backward)
    yield Forward("sampling", sampling, rows)
    yield _drafts(inputs)
    yield Forward("decode step", lambda n: _decode_step(index[:n]), rows)


def _decode_step(row: Tensor) -> Tensor:
    """Start and finish a step with two drafts, for rows whose budgets and guesses differ."""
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
        tallies=row.new_zeros(len(row), 3),
    )
    guesses, drawn = recent[:, :2] % 5, recent[:, :3].contiguous()
    started = start_step(state, guesses, 3, page_size=4, spare_page=9, limit=6)
    is_stop, is_void = torch.arange(7, device=row.device) == 3, row.new_zeros(1, dtype=torch.int32)
    finish_step(state, guesses, drawn, drawn.float(), is_stop, is_void)
    parts = (*started, state.written, state.budgets, state.recent, state.tallies)
    return torch.cat([part.view(len(row), -1).float() for part in parts], 1)


def _drafts(inputs: Inputs) -> Forward:
    """Each row guesses the rest of a text that the table has seen, and one token past its end."""
    rows, known = inputs.rows, 2
    keys = np.arange(rows)
    texts = np.random.default_rng(0).integers(_VOCABULARY, size=(rows, CONTEXT + known))
    table = torch.zeros(1 << 16, dtype=torch.int64, device=inputs.device)
    add_ngrams(table, keys, texts, np.full(rows, known), stamp=1)
    own_keys = torch.tensor(keys, device=inputs.device)
    recent = torch.tensor(texts[:, :CONTEXT].tolist(), device=inputs.device)
    return Forward(
        "n-gram drafts", lambda n: guess_tokens(table, own_keys[:n], recent[:n], known + 1), rows
    )
