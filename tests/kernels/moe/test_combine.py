import torch

from megatron_fp4_kernels.moe.combine import combine
from tests.support.numbers import BF16_ROUNDING, DEVICE, randn, relative_error


def test_combine_is_a_weighted_sum_that_skips_position_minus_1(path):
    rows, weights = randn(6, 1040), torch.rand(2, 3, device=DEVICE)
    rows[5] = torch.nan
    positions = torch.tensor([[4, 0, 2], [1, -1, 3]], dtype=torch.int32, device=DEVICE)
    terms = rows.double()[positions].nan_to_num()
    expected = (terms * weights[..., None]).sum(1)
    assert relative_error(combine(rows, positions, weights), expected) < BF16_ROUNDING / 2
    assert relative_error(combine(rows, positions), terms.sum(1)) < BF16_ROUNDING / 2


def test_combine_rounds_its_sum_only_once(path):
    rows = torch.tensor([256.0, 1.0, 1.0], device=DEVICE).bfloat16()[:, None].repeat(1, 16)
    positions = torch.tensor([[0, 1, 2]], dtype=torch.int32, device=DEVICE)
    assert combine(rows, positions).unique().item() == 258
