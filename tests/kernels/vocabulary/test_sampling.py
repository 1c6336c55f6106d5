import pytest
import torch

from megatron_fp4_kernels.runtime.kernel_path import KernelPath, using_path
from megatron_fp4_kernels.vocabulary.sampling import sample, truncate
from tests.support.numbers import DEVICE, GPU, randn


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_samples_follow_the_softmax_and_never_pick_a_padding_column(varied):
    draws = 40_000
    logits = torch.tensor([1.0, 0.0, -1.0, 0.5, 50.0], device=DEVICE).repeat(draws, 1)
    keys = [torch.arange(draws, device=DEVICE), torch.full((draws,), 7, device=DEVICE)]
    tokens = sample(logits, *(keys if varied == "seeds" else keys[::-1]), 2.0, 4)
    expected = (logits[0, :4] * 2).softmax(0) * draws
    chi_square = ((tokens.bincount() - expected) ** 2 / expected).sum()
    assert chi_square < 16.3  # 99.9% of fair draws, at 3 degrees of freedom


def test_the_sampling_kernel_picks_the_same_tokens_as_the_reference():
    rows = 256 if GPU else 12
    logits = randn(rows, 9216, dtype=torch.float32)
    keys = [torch.randint(bound, (rows,)).to(DEVICE) for bound in (2**63 - 1, 999)]
    with using_path(KernelPath.REFERENCE):
        expected = sample(logits, *keys, 1.5, 9000)
    with using_path(KernelPath.BF16_CORES):
        assert torch.equal(sample(logits, *keys, 1.5, 9000), expected)


@pytest.mark.parametrize("path", [KernelPath.REFERENCE, KernelPath.BF16_CORES])
def test_the_logits_of_some_tokens_get_the_noise_of_those_tokens(path):
    logits, ids = randn(6, 512, dtype=torch.float32), torch.randperm(900)[:500].to(DEVICE)
    keys = [torch.randint(bound, (6,)).to(DEVICE) for bound in (2**63 - 1, 999)]
    whole = logits.new_full((6, 900), -torch.inf).index_copy(1, ids, logits[:, :500])
    with using_path(path):
        assert torch.equal(sample(logits, *keys, 1.5, 500, ids), sample(whole, *keys, 1.5, 900))


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [(2, 1.0, [1, 3]), (0, 0.45, [1]), (0, 0.85, [0, 1, 3]), (2, 0.6, [1]), (9, 1.0, [0, 1, 2, 3])],
)
def test_top_k_and_top_p_keep_the_likeliest_tokens(top_k, top_p, kept):
    logits = torch.tensor([[0.15, 0.5, 0.05, 0.3]], device=DEVICE).log()
    assert truncate(logits, 1.0, 4, top_k, top_p)[0].isfinite().nonzero().flatten().tolist() == kept
