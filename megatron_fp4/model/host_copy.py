"""A copy of a device's tensor in pinned host memory."""

import torch
from torch import Tensor

# torch rounds each pinned allocation up to a power of two. Pieces of this size waste little.
_PIECE_BYTES = 1 << 24


class HostCopy:
    """The bytes of a contiguous tensor. Neither direction of the copy waits for the device."""

    def __init__(self, tensor: Tensor) -> None:
        self._pieces = [
            torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda).copy_(
                piece, non_blocking=True
            )
            for piece in _pieces_of(tensor)
        ]

    def copy_to(self, tensor: Tensor) -> None:
        for piece, values in zip(_pieces_of(tensor), self._pieces, strict=True):
            piece.copy_(values, non_blocking=True)


def _pieces_of(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.detach().view(-1).view(torch.uint8).split(_PIECE_BYTES)
