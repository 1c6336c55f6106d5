"""Fake networks: one GPU plays one rank of EP 8, and each collective is a local copy."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from megatron_fp4.parallel.transport import Transport
from megatron_fp4_kernels.runtime.launch import quick_launch

RANKS = 8


class FreeNetwork(Transport):
    """The transport of rank 0 of eight, to which every other rank sends what rank 0 sends it.

    In an update, its experts therefore compute as many rows as its own tokens route, like a real
    rank's under balanced routing.
    """

    def __init__(self) -> None:
        super().__init__(None)
        self.size = RANKS
        self._stream = torch.cuda.Stream()

    def all_gather(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = rows.new_empty(RANKS * len(rows), rows.shape[1])
        _repeat(rows, out)
        return out

    def all_to_all(self, rows: Tensor, sending: list[int], receiving: list[int]) -> Tensor:
        return rows.clone()

    def start_all_to_all(
        self, rows: Tensor, sending: list[int], receiving: list[int]
    ) -> Callable[[], Tensor]:
        """Start the copy on a separate stream, as NCCL would, and return a function that waits."""
        out = torch.empty_like(rows)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            out.copy_(rows)
        delivered = self._stream.record_event()

        def finish(_source_kept_alive: Tensor = rows) -> Tensor:
            delivered.wait()
            return out

        return finish


class ModelledNetwork(FreeNetwork):
    """A free network on which each all-to-all also takes a latency, and its bytes at a rate.

    Transfers queue behind each other, and their time passes while the GPU computes. The model is
    kinder than NCCL in two ways: it takes no SMs beyond the copy's, and no rank is ever late.
    """

    def __init__(self, bytes_per_second: float, latency: float) -> None:
        super().__init__()
        self._bytes_per_second = bytes_per_second
        self._latency = latency
        self._busy_until = torch.zeros(1, dtype=torch.int64, device="cuda")

    def all_to_all(self, rows: Tensor, sending: list[int], receiving: list[int]) -> Tensor:
        return self.start_all_to_all(rows, sending, receiving)()

    def start_all_to_all(
        self, rows: Tensor, sending: list[int], receiving: list[int]
    ) -> Callable[[], Tensor]:
        sent_bytes = (sum(sending) - sending[self.rank]) * rows.shape[1] * rows.itemsize
        seconds = self._latency + sent_bytes / self._bytes_per_second
        arrival = torch.empty_like(self._busy_until)
        _book[(1,)](self._busy_until, arrival, round(1e9 * seconds), num_warps=1)
        wait_for_copy = super().start_all_to_all(rows, sending, receiving)

        def finish() -> Tensor:
            _wait_until[(1,)](arrival, num_warps=1)
            return wait_for_copy()

        return finish


NETWORKS: dict[str, Callable[[], FreeNetwork]] = {
    "ep8": FreeNetwork,
    "ep8-nvlink": lambda: ModelledNetwork(360e9, 10e-6),
    "ep8-nodes": lambda: ModelledNetwork(45e9, 25e-6),
}


@quick_launch
@triton.jit(do_not_specialize=["nanoseconds"])
def _book(busy_until: tl.tensor, arrival: tl.tensor, nanoseconds: tl.int64) -> None:
    end = tl.maximum(globaltimer(), tl.load(busy_until)) + nanoseconds
    tl.store(busy_until, end)
    tl.store(arrival, end)


@quick_launch
@triton.jit
def _wait_until(arrival: tl.tensor) -> None:
    end, now = tl.load(arrival), globaltimer()
    while now < end:
        now = globaltimer()


def _repeat(rows: Tensor, out: Tensor) -> None:
    # Copy 16-byte words where possible, since PyTorch would copy uint8 one byte at a time.
    source = rows.view(-1)
    words = source.view(torch.complex128) if source.nbytes % 16 == 0 else source
    out.view(-1).view(words.dtype).view(RANKS, -1).copy_(words)
