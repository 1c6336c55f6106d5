import torch

from megatron_fp4_kernels.formats.fp8_kv import round_keys_and_values
from tests.support.numbers import DEVICE, randn


def test_a_head_is_rounded_to_e4m3_with_the_smallest_power_of_two_scale_that_fits():
    qkv = torch.zeros(3, 1, 3, 16)
    values = torch.tensor([[448, 17, 19, 2**-9], [450, 17, 19, 2**-9], [1e9, 0, 0, 0]])
    qkv[:, 0, :, :4] = values[:, None]
    qkv = qkv.to(DEVICE, torch.bfloat16)
    rounded = round_keys_and_values(qkv.clone())
    assert torch.equal(rounded[:, :, 0], qkv[:, :, 0])
    expected = [[448, 16, 20, 2**-9], [448, 16, 20, 0], [448 * 128, 0, 0, 0]]
    assert rounded[:, 0, 1, :4].tolist() == rounded[:, 0, 2, :4].tolist() == expected


def test_fake_quantisation_is_idempotent_and_has_a_straight_through_gradient():
    qkv = (randn(9, 2, 3, 32) * randn(9, 2, 3, 32).mul(3).exp2()).requires_grad_()
    rounded, grad = round_keys_and_values(qkv.clone()), randn(9, 2, 3, 32)
    assert not torch.equal(rounded, qkv)
    assert torch.equal(round_keys_and_values(rounded.detach().clone()), rounded)
    assert torch.equal(torch.autograd.grad(rounded, qkv, grad)[0], grad)
