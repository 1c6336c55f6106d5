"""A launch cache that bypasses Triton's argument binding and kernel lookup.

That lookup is a fifth of the host's work in an update, and under expert parallelism the device
waits for the host in every layer.
"""

import inspect
from collections.abc import Hashable
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .triton_compat import launch_compiled


def quick_launch(kernel: Any) -> Any:
    """Decorate a JIT kernel, which must be called positionally and take its constexprs last."""
    return _QuickLaunch(kernel) if isinstance(kernel, triton.JITFunction) else kernel


class _QuickLaunch:
    """Remembers which compiled kernel Triton chose for each specialisation of the arguments."""

    def __init__(self, kernel: Any) -> None:
        parameters = inspect.signature(kernel.fn).parameters.values()
        is_constant = [parameter.annotation is tl.constexpr for parameter in parameters]
        assert is_constant == sorted(is_constant), f"{kernel} must take its constexprs last."
        self._kernel = kernel
        self._runtime_arguments = is_constant.count(False)
        self._compiled: dict[Hashable, Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> partial[None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        device = triton.runtime.driver.active.get_current_device()
        key = (
            device,
            *map(_specialization, arguments[: self._runtime_arguments]),
            *arguments[self._runtime_arguments :],
            *options.items(),
        )
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = self._kernel[grid](*arguments, **options)
        else:
            launch_compiled(compiled, grid, device, *arguments)


def _specialization(argument: Any) -> Hashable:
    """Return every property of an argument on which Triton may specialise a kernel."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if argument is None:
        return None
    if isinstance(argument, int):
        return isinstance(argument, bool), argument == 1, argument % 16 == 0, argument >> 31
    if isinstance(argument, float):
        return "float"
    if isinstance(argument, tuple):
        return tuple(map(_specialization, argument))
    descriptor = argument
    layout = getattr(descriptor, "layout", None)
    return descriptor.base.dtype, *descriptor.block_shape, descriptor.padding, layout
