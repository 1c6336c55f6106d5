"""Write the weights and the optimizer's state as a Megatron distributed checkpoint."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing import ShardedTensor

from megatron_fp4.compat.checkpoint_writer import save_streaming
from megatron_fp4.model.policy import Policy
from megatron_fp4.weights.checkpoint.folder import TENSORS
from megatron_fp4.weights.checkpoint.pieces import Piece, optimizer_pieces, weight_pieces


def save_tensors(folder: Path, policy: Policy, optimizer: Any | None) -> None:
    """Write this rank's pieces of the checkpoint into `folder`. Every rank must call this."""

    def pieces() -> Iterator[Piece]:
        state = optimizer_pieces(policy, optimizer) if optimizer else ()
        return (p for p in chain(weight_pieces(policy), state) if p.is_writer and len(p.unpadded))

    # The pieces are listed twice and never kept, because those of imported NVFP4 codes are copies.
    shards = {piece.name: _sharded(piece) for piece in pieces()}
    save_streaming(folder / TENSORS, shards, ((piece.name, piece.unpadded) for piece in pieces()))


def _sharded(piece: Piece) -> ShardedTensor:
    data = piece.unpadded.to("meta")
    return ShardedTensor(
        piece.name,
        data,
        data.dtype,
        local_shape=tuple(data.shape),
        global_shape=(piece.rows, *data.shape[1:]),
        global_offset=(piece.first, *[0] * (data.ndim - 1)),
        axis_fragmentations=None,
    )
