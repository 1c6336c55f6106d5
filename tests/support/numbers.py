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


def float64_leaf(tensor):
    """Return a float64 copy of `tensor` that is a leaf for autograd."""
    return tensor.detach().double().requires_grad_()


def float64_kl(student, teacher, reverse_weight):
    """Return each row's mix of KL(teacher ‖ student) and KL(student ‖ teacher), from logits."""
    p, q = (torch.distributions.Categorical(logits=x.double()) for x in (student, teacher))
    kl = torch.distributions.kl_divergence
    return (1 - reverse_weight) * kl(q, p) + reverse_weight * kl(p, q)


def assert_gradients_match(output, inputs, expected, float64_inputs, tolerance=2 * BF16_ROUNDING):
    """Backpropagate one random gradient through `output` and `expected`, and compare."""
    grad = randn(*output.shape).to(output.dtype)
    actual = torch.autograd.grad(output, inputs, grad)
    wanted = torch.autograd.grad(expected, float64_inputs, grad.double())
    for got, want in zip(actual, wanted, strict=True):
        assert relative_error(got, want) < tolerance


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (actual[name], tensor))), name
