from types import SimpleNamespace

import pytest
import torch

from megatron_fp4.model import head
from tests.support.numbers import DEVICE, assert_gradients_match, randn, wide

VOCABULARY, ROWS = 500, 23
ONE_RANK = SimpleNamespace(rank=lambda: 0, size=lambda: 1)


@pytest.fixture
def inputs():
    hidden, weight = randn(ROWS, 32).requires_grad_(), randn(512, 32, scale=0.25).requires_grad_()
    return hidden, weight, torch.randint(VOCABULARY, (ROWS,), device=DEVICE)


def logprobs(inputs):
    return head.head_logprobs(*inputs, 0.7, VOCABULARY, ONE_RANK)[0]


def limit(monkeypatch, block_rows, kept_rows):
    for name, rows in (("LOGITS_AT_ONCE", block_rows), ("LOGIT_GRADIENTS_AT_ONCE", kept_rows)):
        monkeypatch.setattr(head, name, dict.fromkeys(("cpu", "cuda"), rows * 512))


@pytest.mark.parametrize(("block_rows", "kept_rows"), [(99, 99), (5, 99), (3, 8), (5, 5)])
def test_blocks_change_no_bit_and_the_gradients_are_float64s(
    monkeypatch, inputs, block_rows, kept_rows
):
    whole = logprobs(inputs)
    limit(monkeypatch, block_rows, kept_rows)
    actual = logprobs(inputs)
    assert torch.equal(actual, whole)

    hidden, weight = map(wide, inputs[:2])
    expected = (hidden @ weight[:VOCABULARY].T * 0.7).log_softmax(1)[range(ROWS), inputs[2]]
    assert_gradients_match(actual, inputs[:2], expected, (hidden, weight))


def test_the_backward_computes_again_only_the_logits_that_were_not_kept(monkeypatch, inputs):
    limit(monkeypatch, block_rows=4, kept_rows=16)
    result, rows, linear = logprobs(inputs), [], head.linear_forward
    monkeypatch.setattr(head, "linear_forward", lambda *a: rows.append(len(a[0])) or linear(*a))
    result.sum().backward()
    assert sum(rows) == ROWS - 16


def test_scoring_keeps_no_gradient(monkeypatch, inputs):
    expected = logprobs(inputs)
    monkeypatch.setattr(head, "empty_logit_gradient", lambda *_: pytest.fail("It made room."))
    with torch.no_grad():
        assert torch.equal(logprobs(inputs), expected)
