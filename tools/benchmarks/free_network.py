"""One rank of EP 8 on one card, where each exchange is a local copy."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_fp4.parallel.transport import Transport

RANKS = 8


class FreeNetwork(Transport):
    """Rank 0 of eight. The others send it what it sends itself, and reply with its own rows."""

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
        out = rows.new_empty(sum(receiving), rows.shape[1])
        _deliver(rows, out, sending, receiving)
        return out

    def start_all_to_all(
        self, rows: Tensor, sending: list[int], receiving: list[int]
    ) -> Callable[[], Tensor]:
        """On a stream of its own, as NCCL's is."""
        out = rows.new_empty(sum(receiving), rows.shape[1])
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            _deliver(rows, out, sending, receiving)
        delivered = self._stream.record_event()

        def finish(_source_kept_alive: Tensor = rows) -> Tensor:
            delivered.wait()
            return out

        return finish


def _deliver(rows: Tensor, out: Tensor, sending: list[int], receiving: list[int]) -> None:
    is_padded_reply = sending == receiving and rows.is_floating_point()
    if receiving == [sending[0]] * RANKS and not is_padded_reply:
        _repeat(rows[: sending[0]], out)
        return
    # A reply has about as many rows as the experts here computed. Others stand in for the rest.
    for first in range(0, len(out), len(rows)):
        out[first : first + len(rows)] = rows[: len(out) - first]


def _repeat(rows: Tensor, out: Tensor) -> None:
    # Bytes would be copied one at a time.
    source = rows.view(-1)
    words = source.view(torch.complex128) if source.nbytes % 16 == 0 else source
    out.view(-1).view(words.dtype).view(RANKS, -1).copy_(words)
