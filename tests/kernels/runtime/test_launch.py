from unittest.mock import Mock

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_fp4_kernels.runtime.launch import quick_launch

X = torch.zeros(8, 64, dtype=torch.bfloat16)
CALL = {"x": X, "count": 32, "block": TensorDescriptor.from_tensor(X, [8, 16]), "TILE": 64}


def kernel(x, count, block, TILE: tl.constexpr):
    """Only its signature is read."""


@pytest.fixture
def searches(monkeypatch):
    """Launch `kernel` twice, the second time with some changes, and count Triton's searches."""
    monkeypatch.setattr(triton.runtime, "driver", Mock(**{"active.get_current_device": lambda: 0}))
    jitted, launches = triton.JITFunction(kernel), []

    def run(x, y, z, _stream, _function, _metadata, _description, _enter, _exit, *arguments):
        launches.append(((x, y, z), arguments))

    jitted.run = Mock(return_value=Mock(run=run))
    quick = quick_launch(jitted)

    def count(num_warps=4, **changes):
        quick[(1,)](*CALL.values(), num_warps=4)
        quick[(5, 2)](*(CALL | changes).values(), num_warps=num_warps)
        return jitted.run.call_count, launches

    return count


def test_a_call_of_the_same_kind_goes_straight_to_the_compiled_kernel(searches):
    changes = {"x": X[1:], "count": 4096, "block": TensorDescriptor.from_tensor(X[2:], [8, 16])}
    count, ((grid, arguments),) = searches(**changes)
    assert (count, grid) == (1, (5, 2, 1))
    assert all(a is b for a, b in zip(arguments, (CALL | changes).values(), strict=True))


@pytest.mark.parametrize(
    "changes",
    [
        {"x": X.float()},
        {"x": X[0, 1:]},
        {"x": None},
        {"count": 33},
        {"count": 1 << 31},
        {"count": 32.0},
        {"block": TensorDescriptor.from_tensor(X, [8, 32])},
        {"TILE": 128},
        {"num_warps": 8},
    ],
    ids=range(9),
)
def test_whatever_triton_would_compile_apart_is_left_to_triton(searches, changes):
    assert searches(**changes) == (2, [])
