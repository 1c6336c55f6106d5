"""A "free network": one GPU plays one rank of EP 8, and each collective is a local copy."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_fp4.parallel.transport import Transport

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


def _repeat(rows: Tensor, out: Tensor) -> None:
    # Copy 16-byte words where possible, since PyTorch would copy uint8 one byte at a time.
    source = rows.view(-1)
    words = source.view(torch.complex128) if source.nbytes % 16 == 0 else source
    out.view(-1).view(words.dtype).view(RANKS, -1).copy_(words)
