"""Programmatic dependent launch (PDL): a kernel starts before the previous one has finished.

A decode step is some 600 short kernels, so the gaps between them matter. Every program of a kernel
that is launched with `launch_pdl=True` must call `await_inputs` before it writes any memory, and
before it reads what the kernels just before it write. A GEMM lets the next kernel start only after
its own wait, so whatever was written before the latest GEMM, such as weights, may be read early.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def launch_dependents() -> None:
    """Let the next kernel start once every program of this one has got here or has exited."""
    cuda.gdc_launch_dependents()


@triton.jit
def await_inputs(LAUNCH_DEPENDENTS: tl.constexpr = True) -> None:
    """Wait until all earlier kernels have finished and their writes are visible.

    A short kernel lets the next one start at once. A long one passes `LAUNCH_DEPENDENTS=False` and
    calls `launch_dependents` near its end, so that the next kernel does not occupy its SMs.
    """
    if LAUNCH_DEPENDENTS:
        launch_dependents()
    cuda.gdc_wait()
