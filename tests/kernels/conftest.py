import numpy as np
import pytest

from megatron_fp4_kernels.runtime.kernel_path import KernelPath, kernel_path, using_path
from tests.support.numbers import DEVICE, GPU


def _use(path):
    if GPU and path is KernelPath.FP4_CORES and kernel_path(DEVICE) is not path:
        pytest.skip("this card has no FP4 tensor cores")
    with using_path(path), np.errstate(all="ignore"):
        yield path


@pytest.fixture(params=[KernelPath.REFERENCE, KernelPath.BF16_CORES], ids=lambda path: path.name)
def path(request):
    """Run the reference, then the kernel: on the GPU if there is one, else in the interpreter."""
    yield from _use(request.param)


@pytest.fixture(params=list(KernelPath), ids=lambda path: path.name)
def fp4_path(request):
    """Like `path`, and also run the kernels for FP4 tensor cores."""
    yield from _use(request.param)
