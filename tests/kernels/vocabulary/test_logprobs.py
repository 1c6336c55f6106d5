import pytest
import torch

from megatron_fp4_kernels.vocabulary.logprobs import (
    CHUNK,
    chunk_statistics,
    empty_logit_gradient,
    fold_chunks,
    logit_gradient,
    token_logprobs,
)
from tests.support.numbers import BF16_ROUNDING, DEVICE, float64_leaf, randn, relative_error

VOCABULARY = 20 * CHUNK + 3


def padded_logits(chunks):
    logits = randn(5, chunks * CHUNK, scale=4, dtype=torch.float32)
    logits[:, VOCABULARY:] = 1000
    return logits


def test_logprobs_entropy_and_gradient_agree_with_float64(path):
    logits, tokens = padded_logits(21), torch.randint(VOCABULARY, (5,), device=DEVICE)
    leaf = float64_leaf(logits)
    all_logprobs = (leaf[:, :VOCABULARY] * 0.7).log_softmax(-1)
    expected = all_logprobs[range(5), tokens]
    statistics = chunk_statistics(logits, 0.7, VOCABULARY)
    result = fold_chunks(statistics, logits[range(5), tokens], 0.7, VOCABULARY)
    assert relative_error(result.chosen, expected) < 1e-6
    assert relative_error(result.entropy, -(all_logprobs.exp() * all_logprobs).sum(-1)) < 1e-5
    out = empty_logit_gradient(*logits.shape, DEVICE)
    actual = logit_gradient(logits, tokens, result.lse, out, 0.7, VOCABULARY)
    assert relative_error(actual, torch.autograd.grad(expected.sum(), leaf)[0]) < BF16_ROUNDING


@pytest.mark.parametrize("ranks", [2, 8])
def test_sharding_and_padding_the_vocabulary_change_no_bit(path, ranks):
    logits, tokens = padded_logits(24), torch.randint(VOCABULARY, (5,), device=DEVICE)
    width = logits.shape[1] // ranks
    shards = [
        chunk_statistics(shard.contiguous(), 1.3, max(VOCABULARY - rank * width, 0))
        for rank, shard in enumerate(logits.chunk(ranks, 1))
    ]
    sharded = fold_chunks(torch.cat(shards, 1), logits[range(5), tokens], 1.3, VOCABULARY).chosen
    unsharded = token_logprobs(logits[:, : 21 * CHUNK].contiguous(), tokens, 1.3, VOCABULARY)
    assert torch.equal(sharded, unsharded)


def test_the_logprob_of_logits_2_and_0_at_temperature_one_half_is_the_known_value(path):
    logits = torch.zeros(1, CHUNK, device=DEVICE)
    logits[0, 0] = 2
    logprob = token_logprobs(logits, torch.tensor([0], device=DEVICE), 1 / 0.5, 2)
    assert logprob.item() == pytest.approx(-0.01815, abs=1e-5)
