"""The private Triton names that the kernels use, and the differences between Triton's versions.

Containers ship builds from between two releases, so a renamed name is found by `hasattr` and not by
the version number.
"""

from typing import Any

import triton
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.language.target_info import cuda_capability_geq

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
# Before this version, one warp may start a tcgen05 MMA while the others still wait for the
# previous one, so results change from launch to launch (triton-lang/triton issues 9871 and 10590).
# Triton's pipeliner places those waits, so no barrier in a kernel's source can fix it.
FIRST_SAFE_ON_TCGEN05 = (3, 8)


def races_on(capability: tuple[int, int]) -> bool:
    """Return whether this Triton omits barriers from its code for a GPU of `capability`."""
    return capability[0] in (10, 11) and TRITON_VERSION < FIRST_SAFE_ON_TCGEN05


@triton.constexpr_function
def compiles_for_tcgen05() -> bool:
    """Return whether the target's tensor cores read operands from memory instead of registers."""
    return cuda_capability_geq(10) and not cuda_capability_geq(12)


def launch_compiled(kernel: Any, grid: tuple[int, ...], device: int, *arguments: Any) -> None:
    """Launch a compiled kernel that has run before, without Triton's launch hooks.

    Only Triton's profiler sets those hooks, but Triton would build their metadata on every launch.
    """
    x, y, z = (*grid, 1, 1)[:3]
    stream = triton.runtime.driver.active.get_current_stream(device)
    handles = (stream, kernel.function, kernel.packed_metadata)
    kernel.run(x, y, z, *handles, None, None, None, *arguments)


def _renamed(module: Any, new: str, old: str) -> Any:
    return getattr(module, new if hasattr(module, new) else old)


thread_barrier = _renamed(gl, "barrier", "thread_barrier")  # Renamed in 3.7.
# These three were renamed in 3.8.
async_load = _renamed(async_copy, "async_load", "async_copy_global_to_shared")
tma_load = _renamed(tma, "async_load", "async_copy_global_to_shared")
tma_store = _renamed(tma, "async_store", "async_copy_shared_to_global")
# Made public in 3.9.
_reinterpret = _renamed(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")


@builtin
def tma_add(target: Any, at: Any, block: Any, _semantic: Any = None) -> None:
    """Start a TMA reduction. Triton 3.6 has the operation, but not yet `tma.async_atomic_add`."""
    coordinates = _semantic._convert_to_ir_values(at, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, target.handle, coordinates, block.handle)


@gluon.jit
def reinterpret(
    memory: gl.shared_memory_descriptor,
    DTYPE: gl.constexpr,
    SHAPE: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """View shared memory with another dtype, shape and layout."""
    return _reinterpret(memory, DTYPE, SHAPE, LAYOUT)
