"""Write the weights and the optimizer's state as a Megatron distributed checkpoint."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing import ShardedTensor

from megatron_fp4.compat.checkpoint_writer import save_streaming
from megatron_fp4.model.policy import Policy
from megatron_fp4.weights.checkpoint.folder import TENSORS
from megatron_fp4.weights.checkpoint.pieces import (
    Piece,
    base_pieces,
    optimizer_pieces,
    weight_pieces,
)
from megatron_fp4.weights.shards import WeightSource


def save_tensors(folder: Path, policy: Policy, optimizer: Any | None) -> None:
    """Write this rank's pieces of the checkpoint into `folder`. Every rank must call this."""

    def pieces() -> Iterator[Piece]:
        yield from weight_pieces(policy)
        yield from optimizer_pieces(policy, optimizer) if optimizer else ()

    _save(folder, pieces)


def save_base(folder: Path, policy: Policy, base: WeightSource) -> None:
    """Write the LoRA `base` model as whole weights. Every rank must call this."""
    _save(folder, lambda: base_pieces(policy, base))


def _save(folder: Path, pieces: Callable[[], Iterator[Piece]]) -> None:
    def own() -> Iterator[Piece]:
        return (piece for piece in pieces() if piece.is_writer and len(piece.unpadded))

    # The pieces are listed twice and never kept, because some are copies, such as NVFP4 codes.
    shards = {piece.name: _sharded(piece) for piece in own()}
    save_streaming(folder / TENSORS, shards, ((piece.name, piece.unpadded) for piece in own()))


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
