"""The two kinds of self-check case, forward and backward, and the loop that runs them."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.kernel_path import KernelPath, using_path

_TOLERANCE = 1e-2
# A race between warps shows in some launches only.
_REPEATS = 16


class DeltaNetShape(NamedTuple):
    key_heads: int
    values_per_key: int
    head_dim: int
    taps: int


@dataclass(frozen=True)
class OperatorShape:
    """The model's sizes, at which the operators are checked."""

    hidden: int
    expert_width: int
    kv_heads: int
    q_heads_per_kv: int
    head_dim: int
    delta_net: DeltaNetShape | None = None


class Inputs:
    """A seeded source of operands, most of which have `rows` rows."""

    def __init__(self, device: torch.device, rows: int) -> None:
        self.device = device
        self.rows = rows
        self._generator = torch.Generator(device).manual_seed(0)

    def randn(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, device=self.device).bfloat16()


class Finding(NamedTuple):
    """One case's result: its relative `error` from the reference, or the `fault` if it failed."""

    name: str
    error: float | None = None
    fault: str | None = None


class _CheckFailed(Exception):
    """An operator ran, but its result is wrong or not reproducible."""


class Forward(NamedTuple):
    """A forward operator. `run(count)` returns its output for the first `count` of `rows` inputs.

    It must match the reference, repeat bit for bit, and give a row the same bits at every batch
    size and in a CUDA graph. For the graph's sake, `run` may synchronise with the host only the
    first time that it is called with a given count.
    """

    name: str
    run: Callable[[int], Tensor]
    rows: int

    def check(self) -> float:
        (full,), error = _check_launches(lambda: [self.run(self.rows)])
        counts = sorted({1, self.rows // 32 + 1, self.rows // 8 + 1, self.rows - 1})
        for count in counts:
            if not torch.equal(self.run(count), full[:count]):
                raise _CheckFailed(f"gives other bits for {count} rows than for {self.rows}")
        if full.is_cuda and not self._replays(full[: counts[1]]):
            raise _CheckFailed("gives other bits in a CUDA graph")
        return error

    def _replays(self, expected: Tensor) -> bool:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            out = self.run(len(expected))
        for _ in range(_REPEATS):
            out.zero_()
            graph.replay()
            if not torch.equal(out, expected):
                return False
        return True


class Backward(NamedTuple):
    """A backward operator, whose gradients from `run()` must match the reference and repeat."""

    name: str
    run: Callable[[], Sequence[Tensor]]

    def check(self) -> float:
        return _check_launches(self.run)[1]


Case = Forward | Backward


def gradients(operator: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    """Return the gradients of `inputs`, given the gradient `grad` of the operator's output."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(operator(*leaves), leaves, grad)


@torch.no_grad()
def examine(cases: Iterable[Case]) -> list[Finding]:
    """Run each case, and return a finding for each."""
    gc.collect()  # Freeing an older graph in the middle of a capture would abort it.
    findings = []
    for case in cases:
        try:
            findings.append(Finding(case.name, case.check()))
        except _CheckFailed as fault:
            findings.append(Finding(case.name, fault=str(fault)))
        except torch.OutOfMemoryError:
            raise  # Running out of memory says nothing about the kernel.
        except Exception as error:  # A kernel that does not compile has failed too.
            findings.append(Finding(case.name, fault=f"raised {type(error).__name__}: {error}"))
    return findings


def _check_launches(run: Callable[[], Sequence[Tensor]]) -> tuple[Sequence[Tensor], float]:
    """Check that `run` matches the reference and repeats. Return its outputs and worst error."""
    outputs = run()
    with using_path(KernelPath.REFERENCE):
        pairs = zip(outputs, run(), strict=True)
    errors = [(out.double() - exact).norm() / exact.double().norm() for out, exact in pairs]
    error = float(torch.stack(errors).max())
    if not error < _TOLERANCE:
        raise _CheckFailed(f"is {error:.1e} from its reference")
    for _ in range(_REPEATS if outputs[0].is_cuda else 1):
        if not all(map(torch.equal, run(), outputs)):
            raise _CheckFailed("gives other bits when it is launched again")
    return outputs, error
