"""One rank of EP 8 on one card, where each exchange is a local copy."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_fp4.parallel.transport import Transport

RANKS = 8


class FreeNetwork(Transport):
    """Rank 0 of eight. Each of the others sends it what it sends them.

    So in an update its experts compute as many rows as its own tokens ask for, as a real rank's do.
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
        """On a stream of its own, as NCCL's is."""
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
    # Bytes would be copied one at a time.
    source = rows.view(-1)
    words = source.view(torch.complex128) if source.nbytes % 16 == 0 else source
    out.view(-1).view(words.dtype).view(RANKS, -1).copy_(words)
