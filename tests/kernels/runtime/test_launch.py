"""The launch cache against Triton's own choice of kernel.

Triton's argument binding, specialisation and kernel cache all run for real. Only the GPU driver
and the compiler are replaced, so a "compiled kernel" is an object that records its launches.
"""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_fp4_kernels.runtime.launch import quick_launch

X = torch.zeros(64, 256, dtype=torch.bfloat16)
DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float8_e4m3fn, torch.float32)
# These cover more than Triton specialises on today, so that a new specialisation shows.
ARGUMENTS = {
    "integers": [
        *range(-17, 130),
        *(sign * 2**power + d for sign in (1, -1) for power in range(7, 63) for d in (-1, 0, 1)),
        2**63,
    ],
    "other scalars": [0, 1, False, True, 0.0, 1.0, 16.0, 1e300, None],
    "tensors": [
        *(X.view(-1)[offset:] for offset in range(130)),
        *(X.view(dtype) for dtype in DTYPES),
        *(X.T, X[:, ::2], X[:1], X[:0], X[0, 0], torch.nn.Parameter(X)),
    ],
    "tuples": [(X,), (X, X), (X, X.float()), (X, X[0, 1:]), (X, None), (X, 1), (X, 16), ((X,), X)],
    "descriptors": [
        TensorDescriptor.from_tensor(tensor, block, padding)
        for tensor, block, padding in product(
            (X, X[1:], X[:, 8:], X.float()), ([8, 16], [8, 32], [16, 16]), ("zero", "nan")
        )
    ],
    "Gluon descriptors": [
        hopper.TensorDescriptor.from_tensor(tensor, block, gl.NVMMASharedLayout(swizzle, 16))
        for tensor, block, swizzle in product((X, X[1:], X.half()), ([8, 64], [16, 64]), (0, 128))
    ],
}


def function(argument, TILE: tl.constexpr):
    """The kernel's source, which is never compiled."""


class CompiledKernel:
    function = packed_metadata = None

    def __init__(self, launches):
        self.launches = launches

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, _stream, _function, _packed, _metadata, _enter, _exit, *arguments):
        self.launches.append(SimpleNamespace(kernel=self, grid=(x, y, z), arguments=arguments))


@pytest.fixture
def gpu(monkeypatch):
    """Install a fake driver, which has the current `device` and a record of all `launches`."""
    driver = SimpleNamespace(
        device=0,
        launches=[],
        get_current_device=lambda: driver.device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
    monkeypatch.setattr(
        triton.compiler, "compile", lambda *_, **__: CompiledKernel(driver.launches)
    )
    return driver


@pytest.fixture
def kernel(gpu):
    return triton.JITFunction(function)


def assert_launches_as_triton_does(gpu, kernel, cached, *arguments, **options):
    kernel[(5, 2)](*arguments, **options)
    for _ in range(2):  # The second launch always hits the cache.
        cached[(5, 2)](*arguments, **options)
    expected, *launches = gpu.launches[-3:]
    for launch in launches:
        assert launch.kernel is expected.kernel, (arguments, options)
        assert launch.grid == expected.grid
        assert list(map(id, launch.arguments)) == list(map(id, expected.arguments))


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_the_cache_picks_tritons_kernel_for_every_argument(gpu, kernel, kind):
    cached = quick_launch(kernel)
    for argument in ARGUMENTS[kind]:
        assert_launches_as_triton_does(gpu, kernel, cached, argument, 64)
    assert len({launch.kernel for launch in gpu.launches}) > 1


def test_the_cache_picks_tritons_kernel_for_every_device_constexpr_and_option(gpu, kernel):
    cached = quick_launch(kernel)
    for gpu.device, tile, warps in product((0, 1), (64, 128), (4, 8)):
        assert_launches_as_triton_does(gpu, kernel, cached, X, tile, num_warps=warps)
    assert len({launch.kernel for launch in gpu.launches}) == 8


@pytest.mark.parametrize(("first", "second"), [(X, X[1:]), (32, 4096)], ids=["tensor", "integer"])
def test_a_launch_with_a_known_specialisation_skips_tritons_lookup(gpu, kernel, first, second):
    lookups, cached = [], quick_launch(kernel)
    kernel.add_pre_run_hook(lambda *arguments, **_: lookups.append(arguments))
    cached[(1,)](first, 64)
    cached[(1,)](second, 64)
    assert (len(gpu.launches), len(lookups)) == (2, 1)
