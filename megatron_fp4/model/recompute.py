"""Selective recomputation: free chosen activations in the forward, and make them again on demand.

The autograd graph stays as it is. Only its saved tensors are replaced, through hooks, by handles
that compute them again from the same inputs with the same kernels. So no gradient changes.

torch's checkpointing frees what a function saves inside itself, but not its output, which the next
operator saves. Here that is freed too, since most of a layer's activations are such outputs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megatron_fp4.config.recompute import Recompute

# Gives a saved tensor back.
Handle = Callable[[], Tensor]


@contextmanager
def recomputing(level: Recompute) -> Iterator[None]:
    """Run one layer's forward, in which `recomputed` frees the results of `level` and below."""
    layer = _Layer(level)
    token = _current.set(layer)
    try:
        with saved_tensors_hooks(layer.pack, _unpack):
            yield
    finally:
        _current.reset(token)
        layer.outputs.clear()  # Saved tensors keep their hooks, and so this object, alive.


def is_recomputed(level: Recompute) -> bool:
    """Return whether the running layer recomputes the results of `level`."""
    return (layer := _current.get()) is not None and level <= layer.level


def recomputed[Result](level: Recompute, function: Callable[..., Result], *args: Any) -> Result:
    """Return `function(*args)`, which is a tensor or a tuple, and keep only `args` at `level`.

    The function must give the same bits when it is called again, and change nothing else.
    """
    layer = _current.get()
    if layer is None or level > layer.level:
        return function(*args)
    call = _Call(function, [layer.hold(argument) for argument in args])
    with saved_tensors_hooks(call.pack, _unpack):
        result = function(*args)
    inputs = set(map(_storage, _tensors(args)))
    for index, output in enumerate(_tensors(result)):
        if output.numel() and _storage(output) not in inputs:
            layer.outputs[_storage(output)] = _Output(output, call, index)
    return result


class _Call:
    """One call of a function. It is repeated when a handle needs it, and freed with the last one.

    arguments: a function that gives each argument back.
    """

    def __init__(self, function: Callable[..., Any], arguments: list[Callable[[], Any]]) -> None:
        self._function = function
        self._arguments = arguments
        self._saved_count = 0

    def pack(self, _: Tensor) -> Handle:
        """Stand in for a tensor that the function saves. A repeat saves in the same order."""
        index = self._saved_count
        self._saved_count += 1
        return lambda: self._repeat[1][index]

    def output(self, index: int) -> Tensor:
        return self._repeat[0][index]

    @cached_property
    def _repeat(self) -> tuple[list[Tensor], list[Tensor]]:
        """The function's outputs, and the tensors that it saves."""
        args = [argument() for argument in self._arguments]
        saved: list[Tensor] = []
        hooks = saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), _unpack)
        with torch.enable_grad(), hooks:
            outputs = [output.detach() for output in _tensors(self._function(*args))]
        assert len(saved) == self._saved_count, f"{self._function} saved other tensors this time."
        return outputs, saved


class _Output(NamedTuple):
    """An output of `call`. Holding `tensor` keeps its address from being used for another."""

    tensor: Tensor
    call: _Call
    position: int


class _Layer:
    """The forward of one layer, and the `outputs` in it that will be recomputed, by storage."""

    def __init__(self, level: Recompute) -> None:
        self.level = level
        self.outputs: dict[tuple[int, torch.dtype], _Output] = {}

    def pack(self, tensor: Tensor) -> Handle:
        """Keep `tensor`, unless it is a recomputed output or a view of one."""
        if (output := self.outputs.get(_storage(tensor))) is None:
            return tensor.detach().detach  # The handle must not hold the graph that holds it.
        _, call, position = output
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: call.output(position).as_strided(*view)

    def hold(self, argument: Any) -> Callable[[], Any]:
        """Return a function that gives `argument` back."""
        if not isinstance(argument, Tensor):
            return lambda: argument
        # What an operator saves may depend on whether its input requires a gradient.
        handle, requires_grad = self.pack(argument), argument.requires_grad
        return lambda: handle().requires_grad_(requires_grad)


_current: ContextVar[_Layer | None] = ContextVar("recomputing", default=None)


def _unpack(handle: Handle) -> Tensor:
    return handle()


def _tensors(values: Any) -> list[Tensor]:
    items = values if isinstance(values, tuple) else (values,)
    return [item for item in items if isinstance(item, Tensor)]


def _storage(tensor: Tensor) -> tuple[int, torch.dtype]:
    return tensor.untyped_storage().data_ptr(), tensor.dtype
