"""Make Megatron's checkpoint save hold one tensor at a time in host memory.

Megatron saves through torch's `FileSystemWriter`, which keeps the host copy of every tensor until
the rank's file is closed. On a GPU those copies are pinned, so torch rounds each up to a power of
two and caches it for the rest of the job. An upstream writer that frees each unpinned copy once it
is written would make this unnecessary.
"""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as torch_dist
from torch import Tensor
from torch.distributed.checkpoint import FileSystemWriter, SavePlan, SavePlanner
from torch.distributed.checkpoint.filesystem import DEFAULT_SUFFIX, _StorageInfo
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future


def save_streaming(
    folder: Path, shards: dict[str, ShardedTensor], values: Iterable[tuple[str, Tensor]]
) -> None:
    """Save a Megatron distributed checkpoint. Every rank must call this.

    shards: the shape, dtype and offset of each of this rank's tensors. Their data is not read.
    values: the data of each, by name. It is consumed as the file is written.
    """
    writer = _StreamingWriter(folder, values)
    with patch.object(torch_dist, "_get_filesystem_writer", lambda *_, **__: writer):
        # Megatron's validation is off, since the planner checks that the shards tile each tensor.
        dist_checkpointing.save(shards, str(folder), validate_access_integrity=False)


class _StreamingWriter(FileSystemWriter):
    """Writes the same format as torch's writer: one file a rank, of `torch.save` archives."""

    def __init__(self, folder: Path, values: Iterable[tuple[str, Tensor]]) -> None:
        super().__init__(folder)
        self._values = values

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        file_name = f"{plan.storage_data.prefix}0{DEFAULT_SUFFIX}"
        items = {item.index.fqn: item for item in plan.items}
        results = []
        with Path(self.path, file_name).open("wb") as file:

            def write(name: str, value: Any) -> None:
                start = file.tell()
                if isinstance(value, io.BytesIO):
                    file.write(value.getbuffer())
                else:
                    # A host tensor is copied too, since `torch.save` writes all of a view's base.
                    torch.save(value.to("cpu", copy=True), file)
                length = file.tell() - start
                location = _StorageInfo(file_name, start, length)
                results.append(WriteResult(items[name].index, length, location))

            for name, item in items.items():
                if item.type is WriteItemType.BYTE_IO:  # Megatron adds one such record.
                    write(name, planner.resolve_data(item))
            for name, tensor in self._values:
                write(name, tensor)
            file.flush()
            os.fsync(file.fileno())
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done
