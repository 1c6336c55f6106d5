"""Random tensors and error measures for the tests."""

import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
BF16_ROUNDING = 2.0**-8


def randn(*shape, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(*shape) * scale).to(DEVICE, dtype)


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm())


def wide(tensor):
    """A float64 leaf with the values of `tensor`."""
    return tensor.detach().double().requires_grad_()


def assert_gradients_match(output, inputs, expected, wide_inputs, tolerance=2 * BF16_ROUNDING):
    grad = randn(*output.shape).to(output.dtype)
    actual = torch.autograd.grad(output, inputs, grad)
    wanted = torch.autograd.grad(expected, wide_inputs, grad.double())
    for got, want in zip(actual, wanted, strict=True):
        assert relative_error(got, want) < tolerance


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (actual[name], tensor))), name
