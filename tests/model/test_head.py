from types import SimpleNamespace

import pytest
import torch

from megatron_fp4.model import head
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, using_path
from tests.support.numbers import (
    DEVICE,
    assert_gradients_match,
    float64_kl,
    float64_leaf,
    randn,
    relative_error,
)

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
def test_block_sizes_change_no_logprob_and_gradients_match_float64(
    monkeypatch, inputs, block_rows, kept_rows
):
    whole = logprobs(inputs)
    limit(monkeypatch, block_rows, kept_rows)
    actual = logprobs(inputs)
    assert torch.equal(actual, whole)

    hidden, weight = map(float64_leaf, inputs[:2])
    expected = (hidden @ weight[:VOCABULARY].T * 0.7).log_softmax(1)[range(ROWS), inputs[2]]
    assert_gradients_match(actual, inputs[:2], expected, (hidden, weight))


def test_the_backward_recomputes_only_logits_whose_gradient_was_not_saved(monkeypatch, inputs):
    limit(monkeypatch, block_rows=4, kept_rows=16)
    result, rows, linear = logprobs(inputs), [], head.linear_forward
    monkeypatch.setattr(head, "linear_forward", lambda *a: rows.append(len(a[0])) or linear(*a))
    result.sum().backward()
    assert sum(rows) == ROWS - 16


def test_a_forward_without_grad_saves_no_logit_gradient(monkeypatch, inputs):
    expected = logprobs(inputs)
    monkeypatch.setattr(
        head, "empty_logit_gradient", lambda *_: pytest.fail("A buffer was allocated.")
    )
    with torch.no_grad():
        assert torch.equal(logprobs(inputs), expected)


@pytest.mark.parametrize(
    ("objective", "kept_rows", "path"),
    [
        (head.Objective(0.0, trains_logprobs=False, trains_kl=True), 99, KernelPath.REFERENCE),
        (head.Objective(0.3, trains_logprobs=False, trains_kl=True), 8, KernelPath.REFERENCE),
        (head.Objective(1.0, trains_logprobs=True, trains_kl=False), 8, KernelPath.REFERENCE),
        (head.Objective(1.0, trains_logprobs=True, trains_kl=True), 8, KernelPath.REFERENCE),
        (head.Objective(0.5, trains_logprobs=True, trains_kl=True), 16, KernelPath.BF16_CORES),
    ],
)
def test_the_divergence_from_a_teacher_and_its_gradients_match_float64(
    monkeypatch, inputs, objective, kept_rows, path
):
    # The teacher has another width and scale, and lacks the student's last ten tokens.
    theirs, shared = (randn(ROWS, 48), randn(512, 48, scale=0.25)), VOCABULARY - 10
    teacher, targets = (
        head.Teacher(*theirs, 1.3, shared, objective),
        inputs[2].clamp_(max=shared - 1),
    )
    hidden, weight = map(float64_leaf, inputs[:2])
    x, y = hidden @ weight[:VOCABULARY].T * 0.7, theirs[0].double() @ theirs[1].double().T * 1.3
    kl = float64_kl(x[:, :shared], y[:, :shared], objective.reverse_weight)
    expected = x.log_softmax(1)[range(ROWS), targets], kl
    with using_path(path):
        alone = logprobs(inputs)
        limit(monkeypatch, 5, kept_rows)
        output = head.head_logprobs(*inputs, 0.7, VOCABULARY, ONE_RANK, teacher)
        assert torch.equal(output.logprobs, alone)
        assert relative_error(output.kl, kl) < 1e-5
        wanted = y[:, :shared].log_softmax(1)[range(ROWS), targets]
        assert relative_error(output.teacher_logprobs, wanted) < 1e-5

        actual = output.logprobs, output.kl
        assert tuple(x.requires_grad for x in actual) == objective[1:]
        trained = [index for index in (0, 1) if actual[index].requires_grad]
        actual, expected = (torch.cat([both[i] for i in trained]) for both in (actual, expected))
        assert_gradients_match(actual, inputs[:2], expected, (hidden, weight))
