import pytest
import torch

from megatron_fp4_kernels.vocabulary.divergence import (
    CHUNK,
    LogitPair,
    chunk_moments,
    divergence_gradient,
    fold_moments,
)
from megatron_fp4_kernels.vocabulary.logprobs import empty_logit_gradient
from tests.support.numbers import (
    BF16_ROUNDING,
    DEVICE,
    float64_kl,
    float64_leaf,
    randn,
    relative_error,
)

VOCABULARY = 8 * CHUNK + 3


def padded_logits(chunks, noise=4.0):
    """The teacher has another scale and an offset, and the padding would overflow if it counted."""
    student = randn(3, chunks * CHUNK, scale=4, dtype=torch.float32)
    teacher = (student * 0.7 + randn(*student.shape, scale=noise, dtype=torch.float32) + 9) / 1.3
    student[:, VOCABULARY:], teacher[:, VOCABULARY:] = 1000, -2000
    return LogitPair(student, teacher, 0.7, 1.3, VOCABULARY)


def gradient_of(logits, reverse_weight):
    result = fold_moments(chunk_moments(logits), VOCABULARY)
    out = empty_logit_gradient(*logits.student.shape, DEVICE)
    return result, divergence_gradient(logits, result, reverse_weight, out)


@pytest.mark.parametrize(("reverse_weight", "noise"), [(0.0, 4), (1.0, 4), (0.25, 0.3), (1.0, 60)])
def test_both_divergences_and_the_gradient_of_their_mix_agree_with_float64(
    path, reverse_weight, noise
):
    logits = padded_logits(10, noise)
    leaf = float64_leaf(logits.student)
    x, y = leaf[:, :VOCABULARY] * 0.7, logits.teacher[:, :VOCABULARY].double() * 1.3
    result, gradient = gradient_of(logits, reverse_weight)
    assert relative_error(result.forward, float64_kl(x, y, 0)) < 1e-4
    assert relative_error(result.reverse, float64_kl(x, y, 1)) < 1e-4
    assert relative_error(result.teacher_lse, y.logsumexp(1)) < 1e-6
    (expected,) = torch.autograd.grad(float64_kl(x, y, reverse_weight).sum(), leaf)
    assert relative_error(gradient, expected) < BF16_ROUNDING
    assert not gradient[:, VOCABULARY:].any()


def test_equal_logits_have_exactly_no_divergence_and_no_gradient(path):
    student = padded_logits(9).student
    result, gradient = gradient_of(LogitPair(student, student, 0.7, 0.7, VOCABULARY), 0.5)
    assert not (result.forward.any() or result.reverse.any() or gradient.any())


def test_sharding_and_padding_the_vocabulary_change_no_bit_of_a_divergence(path):
    def columns(first, end):
        student, teacher = (x[:, first * CHUNK : end * CHUNK].contiguous() for x in logits[:2])
        valid = max(VOCABULARY - first * CHUNK, 0)
        return chunk_moments(LogitPair(student, teacher, 0.7, 1.3, valid))

    logits = padded_logits(12)
    shards = torch.cat([columns(first, first + 3) for first in range(0, 12, 3)], 1)
    sharded, whole = fold_moments(shards, VOCABULARY), fold_moments(columns(0, 9), VOCABULARY)
    assert torch.equal(torch.stack(sharded), torch.stack(whole))
