"""Compare a whole model's gradient on the Triton kernels with that on the reference operators.

The two forwards differ in the last place, and 4-bit activations turn such a difference into another
code or another route. Two free-running gradients can therefore be far apart although both are
right. So the reference's forward is pinned here: each operator's output is checked against the
kernel's, and then overwritten with it. Both backwards then start from the same activations, codes
and routes on any device, and may differ only by rounding.
"""

from contextlib import ExitStack
from dataclasses import fields

import numpy as np
import pytest

from megatron_fp4.model.hooks import observed
from megatron_fp4.model.operators import Operators
from megatron_fp4_kernels.formats.nvfp4 import Quantized
from megatron_fp4_kernels.formats.quantize import dequantize
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, using_path
from tests.support.models import backward, same_bits, trainer_for
from tests.support.numbers import BF16_ROUNDING, relative_error
from tests.support.runs import random_requests, tiny_config

# Each token goes to two of the four experts, so that the routes matter.
SMALL = ("model.layers=1", "model.vocab_size=16", "rollout.max_new_tokens=2")


def tensors_in(output):
    if isinstance(output, Quantized):
        return output.codes, output.scales, output.global_scale
    return output if isinstance(output, tuple) else (output,)


def scores_and_gradients(learner, rollouts, observer):
    """Run a backward whose forward calls `observer(role, output)` after each operator."""
    (operators,) = learner.policy.operators.values()
    with ExitStack() as stack:
        for role in (field.name for field in fields(Operators)):
            stack.enter_context(
                observed(operators, role, lambda out, *_, role=role: observer(role, out))
            )
        scores = backward(learner, rollouts)
    weights = learner.policy.named_weights()
    return scores, {name: module.weight.main_grad.clone() for name, module in weights}


@pytest.mark.parametrize("recipe", ["nvfp4", "bf16"])
def test_kernel_gradients_match_the_reference_on_the_same_activations(monkeypatch, recipe):
    monkeypatch.setattr("megatron_fp4.weights.load.choose_kernels", lambda _: None)
    config, recorded = tiny_config(*SMALL, f"precision.recipe={recipe}"), {}

    def record(role, output):
        recorded[role] = [tensor.detach().clone() for tensor in tensors_in(output)]

    def check_and_overwrite(role, output):
        from_kernel = recorded.pop(role)
        if isinstance(output, Quantized):
            # A value on the edge between two codes may take either.
            error = relative_error(dequantize(Quantized(*from_kernel)), dequantize(output))
            assert error < 0.1, role
        else:
            assert relative_error(from_kernel[0], tensors_in(output)[0]) < 2 * BF16_ROUNDING, role
        for tensor, values in zip(tensors_in(output), from_kernel, strict=True):
            tensor.data.copy_(values)

    with using_path(KernelPath.BF16_CORES), np.errstate(all="ignore"):
        learner, sampler = trainer_for(config)
        rollouts = sampler.generate(random_requests([3, 5], vocabulary=16))
        scores, actual = scores_and_gradients(learner, rollouts, record)
        assert same_bits(rollouts, scores)
    with using_path(KernelPath.REFERENCE):
        _, expected = scores_and_gradients(trainer_for(config)[0], rollouts, check_and_overwrite)
    assert not recorded

    errors = {name: relative_error(actual[name], gradient) for name, gradient in expected.items()}
    assert {name: error for name, error in errors.items() if not error < 0.02} == {}
