"""The safetensors files of a model folder: one file, or numbered shards and their index."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_fp4.errors import UserError
from megatron_fp4.families.parameters import Shape
from megatron_fp4.terminal import warn
from megatron_fp4.weights.hf.configs import write_json

SHARD_BYTES = 2 << 30
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool,
    "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip


class SafetensorsFolder:
    """Reads a model folder's tensors by name, from their offsets in the files' headers.

    `safe_open` parses a whole header each time it is called, and an NVFP4 model's lists thousands
    of tensors. A file that is kept open stays memory-mapped, and grows the process as it is read.
    """

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, str] = {}
        self._offsets: dict[str, int] = {}
        try:
            for file in _weight_files(folder):
                self._read_header(file)
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise UserError(
                f"Cannot read the safetensors weights in {folder} ({error}). "
                "Download the model again, or save it as safetensors."
            ) from error

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """Read the tensor `name`, or only its `rows`."""
        shape, dtype, offset = self.shapes[name], _DTYPES[self.dtypes[name]], self._offsets[name]
        if rows is not None:
            first, end, _ = rows.indices(shape[0])
            offset += first * math.prod(shape[1:]) * dtype.itemsize
            shape = (end - first, *shape[1:])
        tensor = torch.empty(shape, dtype=dtype)
        with self.files[name].open("rb") as file:
            file.seek(offset)
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise UserError(f"{file.name} was cut short while it was being read. Try again.")
        return tensor

    def _read_header(self, path: Path) -> None:
        # `safe_open` checks that the header is valid and matches the file, but gives no offsets.
        with safe_open(path, "pt"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            self.files[name] = path
            self.shapes[name] = tuple(entry["shape"])
            self.dtypes[name] = entry["dtype"]
            self._offsets[name] = data_start + entry["data_offsets"][0]


def write_safetensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
    """Write `tensors` in transformers' file layout, and return their size in bytes.

    Only one file's tensors are in memory at a time.
    """
    names: list[list[str]] = []
    total = 0
    for shard in _group_into_files(tensors):
        save_file(shard, folder / str(len(names)), {"format": "pt"})
        names.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()

    count = len(names)
    weight_map: dict[str, str] = {}
    for index, members in enumerate(names):
        file = f"model-{index + 1:05d}-of-{count:05d}.safetensors" if count > 1 else _SINGLE_FILE
        path = (folder / str(index)).rename(folder / file)
        # safetensors creates files that only their owner can read. Follow the folder's mode.
        path.chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(members, file)
    if count > 1:
        write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def _weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would load. It prefers a single file to an index."""
    single_file, index = folder / _SINGLE_FILE, folder / _INDEX
    if not index.exists():
        return [single_file]
    if single_file.exists():
        warn(f"{folder} has both {_SINGLE_FILE} and {_INDEX}. Only the first is read.")
        return [single_file]
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return [folder / name for name in sorted(names)]


def _group_into_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # A view would keep its whole base alive, and safetensors refuses tensors that share memory.
        shard[name] = tensor.clone()
        size += tensor.nbytes
    yield shard
