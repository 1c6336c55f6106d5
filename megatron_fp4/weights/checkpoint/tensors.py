"""Read rows of a checkpoint's tensors, loading only the chunks that hold those rows."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core.safe_globals import SafeDCPUnpickler
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from megatron_fp4.weights.checkpoint.folder import TENSORS, damaged


class CheckpointTensors:
    """Reads the tensors of a Megatron distributed checkpoint by name.

    Megatron's own loader is not used, for two reasons. It passes any entry that the index marks as
    bytes to torch's unrestricted unpickler, so a checkpoint could run code. And it checks no CRC,
    so a flipped bit would go unnoticed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._reading(), (folder / TENSORS / ".metadata").open("rb") as file:
            index = SafeDCPUnpickler(file).load()
            self._tensors = index.state_dict_metadata
            self._locations = index.storage_data

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def data_files(self) -> set[str]:
        return {location.relative_path for location in self._locations.values()}

    def read(self, name: str, rows: slice) -> Tensor:
        """Read `rows` of the tensor `name`. Rows past its end are left out."""
        with self._reading():
            tensor = self._tensors[name]
            first, end, _ = rows.indices(tensor.size[0])
            parts = [torch.empty(0, *tensor.size[1:], dtype=tensor.properties.dtype)]
            for chunk in sorted(tensor.chunks, key=lambda chunk: chunk.offsets[0]):
                start = chunk.offsets[0]
                if start < end and first < start + chunk.sizes[0]:
                    piece = self._load(self._locations[MetadataIndex(name, chunk.offsets)])
                    parts.append(piece[max(first - start, 0) : end - start])
            if sum(map(len, parts)) != end - first:
                raise ValueError(f"a part of {name} is missing")
            return parts[1] if len(parts) == 2 else torch.cat(parts)

    def _load(self, location: Any) -> Tensor:
        with (self.folder / TENSORS / location.relative_path).open("rb") as file:
            file.seek(location.offset)
            archive = io.BytesIO(file.read(location.length))
        if zipfile.ZipFile(archive).testzip() is not None:
            raise ValueError(f"a tensor in {location.relative_path} fails its checksum")
        archive.seek(0)
        return torch.load(archive, map_location="cpu", weights_only=True)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Report any failure inside the block as a damaged checkpoint."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle or archive may raise anything.
            raise damaged(self.folder, f"{type(error).__name__}: {error}") from error
